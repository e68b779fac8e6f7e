"""What to say when no plan makes a user's own step fit."""

from rematlab.analysis.function_step import FunctionStep
from rematlab.analysis.jaxpr_counts import JaxprCounts
from rematlab.analysis.modules import by_module
from rematlab.search.candidates import Trial
from rematlab.spec.errors import NothingFits
from rematlab.spec.units import format_bytes


def nothing_fits(
    least: Trial[FunctionStep],
    budget_bytes: int,
    saves_nothing: bool,
    holder: str,
    narrowed_by: str,
) -> NothingFits:
    """The least that was found, what holds it, and what would lower it.

    Args:
        saves_nothing: No plan without splits needed less than the plain step.
        holder: A sentence on what holds the peak, or none.
        narrowed_by: Sentences on what kept plans out of the search.
    """
    peak, stats = least.compiled.peak_bytes, least.compiled.stats
    if not least.fits_host:
        return NothingFits(
            f"no plan fits the host: the step itself keeps "
            f"{format_bytes(least.compiled.host_bytes or 0)} there for each device, and may keep "
            f"{format_bytes(least.host_budget_bytes)}. Keep less in pinned_host, or use more hosts",
            least.plan,
            peak,
        )
    reading = JaxprCounts(least.step.unsplit.traced)
    sentences = [
        f"no plan fits in {format_bytes(budget_bytes)}. "
        f"The least found is {format_bytes(peak)} ({least.plan.describe()})"
    ]
    if stats:
        results = stats.output_size_in_bytes - stats.alias_size_in_bytes
        sentences[0] += (
            f": arguments {format_bytes(stats.argument_size_in_bytes)}, results that take no "
            f"argument's place {format_bytes(results)}, gradients, activations and workspace "
            f"{format_bytes(stats.temp_size_in_bytes)}"
        )
    sentences += [holder] if holder else []
    # Saved tensors are counted whole, which says little of a split step.
    saved = {} if least.plan.splits else by_module(reading.forward.saved())
    for module, size in list(saved.items())[:1]:
        sentences.append(f"Of the saved tensors, most are of {module}: {format_bytes(size)}")
    if not least.step.has_checkpoint and reading.forward.kept:
        sentences.append(
            "Nothing could be recomputed: wrap the loss in rematlab.checkpoint(loss_fn), without a "
            "plan of its own"
        )
    elif least.step.has_checkpoint and saves_nothing:
        sentences.append(
            "No recomputation lowered the peak. Check that rematlab.checkpoint is inside jax.grad"
        )
    sentences += [one[0].upper() + one[1:] for one in reading.donation_warnings()]
    if stats and stats.argument_size_in_bytes > budget_bytes:
        sentences.append("The arguments alone are too large: split the state over more devices")
    else:
        sentences.append("A smaller batch or 16-bit activations would lower the activations")
    return NothingFits(". ".join(sentences) + narrowed_by, least.plan, peak)

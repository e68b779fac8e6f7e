"""How many parameters a model has, uses for a token, and trains."""

import jax

from rematlab.models.frozen import CHOICE_BIAS, weight_sizes
from rematlab.remat.trees import floats
from rematlab.spec.model import Model, ModelSpec
from rematlab.spec.values import Row
from rematlab.workload import Tree


def parameter_counts(model: Model, params: Tree) -> Row:
    """The columns `params`, `active_params` and `trained_params`, from the parameters' shapes."""
    sizes = weight_sizes(params)
    total, unused = sum(sizes.values()), 0
    if isinstance(model, ModelSpec) and model.experts and model.experts_per_token:
        # No gradient moves it, and published counts leave it out.
        total -= sum(size for names, size in sizes.items() if CHOICE_BIAS in names)
        routed = sum(size for names, size in sizes.items() if "experts" in names)
        unused = routed // model.experts * (model.experts - model.experts_per_token)
    trained = sum(leaf.size for leaf in jax.tree.leaves(floats(params)))
    return {"params": total, "active_params": total - unused, "trained_params": trained}

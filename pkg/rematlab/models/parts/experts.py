"""A mixture of experts that drops no token, with shared experts beside the routed ones."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.models.frozen import CHOICE_BIAS, widened
from rematlab.models.ops import named
from rematlab.models.parts.base import FeedForwardPart, Survey
from rematlab.models.parts.dense import mlp, mlp_matrices, widening
from rematlab.models.parts.routed import Routed, expert_devices
from rematlab.models.routing import Routing, balance_losses, route
from rematlab.models.weights import Declared, Matrix, Weight, norm_weights
from rematlab.spec.errors import Unsupported
from rematlab.workload import PLAIN_KERNELS, Context, Tree


class Part(FeedForwardPart):
    """Names the router's logits `router`, and the experts' hidden layers `mlp_in`."""

    @property
    def _hidden(self) -> int:
        return self.spec.expert_mlp or self.spec.mlp or 0

    def weights(self) -> Declared:
        spec = self.spec
        assert spec.experts
        experts = {"experts": spec.experts}
        declared: dict[str, Weight | Matrix | Declared] = {
            "mlp_norm": norm_weights(spec),
            "router": Matrix({"embed": spec.width}, experts, spec.router_bias, takes_adapter=False),
            "experts": {
                name: dataclasses.replace(matrix, copies=experts, takes_adapter=False)
                for name, matrix in mlp_matrices(spec, self._hidden).items()
            },
        }
        if spec.shared_experts:
            declared["shared"] = mlp_matrices(spec, spec.shared_experts * self._hidden)
        if spec.router == "sigmoid":
            declared[CHOICE_BIAS] = Weight(experts)
        return declared

    def _logits(self, norm: Tree, router: Tree, x_bsd: jax.Array) -> jax.Array:
        x_bsd = self.ops.pre_norm(norm, x_bsd)
        kernel = router["kernel"].astype(x_bsd.dtype)
        logits = jnp.einsum("bsd,de->bse", x_bsd, kernel, preferred_element_type=jnp.float32)
        return logits + router["bias"][None, None] if "bias" in router else logits

    def survey(
        self, params: Tree, x_bsd: jax.Array, counted_bs: jax.Array | None, state: Tree = None
    ) -> Survey:
        spec, lean = self.spec, self.ops.lean
        logits = lean(self._logits)(params["mlp_norm"], params["router"], x_bsd)
        logits = checkpoint_name(logits, "router")
        routing = route(spec, logits, params.get(CHOICE_BIAS))
        if counted_bs is None:
            return Survey(routing)
        losses = lean(lambda *inputs: balance_losses(spec, *inputs))
        weight = spec.balance_loss / (spec.layers - spec.dense_layers)
        return Survey(routing, weight * losses(logits, routing.chosen_bsk, counted_bs))

    def transform(self, params: Tree, x_bsd: jax.Array, notes: Routing, ctx: Context) -> jax.Array:
        norm, experts = params["mlp_norm"], params["experts"]
        routed = Routed(self.ops, x_bsd.shape, self._hidden) if self.ops.is_fused else self._all
        out_bsd = routed(norm, experts, x_bsd, notes)
        if "bias" in experts["mlp_out"]:
            biases_ed = experts["mlp_out"]["bias"].astype(x_bsd.dtype)
            out_bsd += jnp.einsum("bse,ed->bsd", self._gates(notes).astype(x_bsd.dtype), biases_ed)
        if "shared" in params:
            out_bsd += mlp(self.ops, norm, params["shared"], x_bsd, ctx)
        return out_bsd

    def _gates(self, routing: Routing) -> jax.Array:
        """The weight of every expert for each token."""
        is_chosen = nn.one_hot(routing.chosen_bsk, self.spec.experts or 0)
        return (is_chosen * routing.weights_bsk[..., None]).sum(2)

    def _all(self, norm: Tree, experts: Tree, x: jax.Array, routing: Routing) -> jax.Array:
        """The plainest form: every expert on every token, and most results times zero."""
        if expert_devices() > 1 and not PLAIN_KERNELS.value:
            raise Unsupported(
                "expert_parallel: the reference kernels run every expert on every token. "
                "Use `kernels: tuned`"
            )
        x_bsd = self.ops.pre_norm(norm, x)

        def kernel(name: str) -> jax.Array:
            return widened(experts[name]["kernel"], x.dtype).astype(x.dtype)

        def widen(name: str) -> jax.Array:
            hidden = jnp.einsum("bsd,edf->bsef", x_bsd, kernel(name))
            if "bias" in experts[name]:
                hidden += experts[name]["bias"].astype(x.dtype)[None, None]
            return named(hidden, ("batch", "length", "experts", "mlp"), "mlp_in")

        active = self.ops.activate([widen(name) for name in widening(self.spec)])
        weighted = (active * self._gates(routing)[..., None]).astype(x.dtype)
        return jnp.einsum("bsef,efd->bsd", weighted, kernel("mlp_out"))

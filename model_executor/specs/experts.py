"""A mixture of experts, which ranks split by expert and then by width."""

from typing import ClassVar

import msgspec

from distributed.topology import Placement, Shard, round_up
from model_executor.specs.block import DecodeCost
from model_executor.specs.mlp import GatedSpec, MlpNames
from model_executor.specs.parameters import ExpertSpan, Parameter, norm

SHARED_EXPERTS = MlpNames.under("mlp.shared_experts")
# A rank with no more than this of a shared expert's width spends its time reading the gathered
# rows, and not multiplying them.
NARROW_SHARD = 128


class Routing(msgspec.Struct, frozen=True):
    """How router logits become each token's experts and their weights."""

    top_k: int
    normalize: bool
    scale: float = 1.0
    # If set, scores are sigmoids, a learned bias affects the choice, and a group of experts ranks
    # by its best two. Otherwise scores are a softmax, and a group ranks by its best one.
    biased_sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1
    prescored: bool = False  # The layer has made the logits scores, so they take neither function.


class ExpertsSpec(GatedSpec, frozen=True):
    count: int
    width: int
    routing: Routing
    shared_width: int = 0  # The width of an MLP that every token takes, unweighted.
    weighted_shared: int = 0  # Further experts that every token takes, weighted by the router.
    learned_scale: bool = False  # The output is multiplied by one stored number.
    bias: bool = False  # The router and the routed experts have biases.
    limit: float | None = None  # A routed expert's gate is capped at it, and its up clamped to it.
    router: str = "mlp.gate"
    names: MlpNames = MlpNames.under("mlp.experts.{}")  # Without "{}", experts are stacked.

    has_experts: ClassVar[bool] = True
    shared_names: ClassVar[MlpNames] = SHARED_EXPERTS  # Of the MLP of `shared_width`.
    # The kernels keep a hidden row for each choice of each token, so they take at most this many
    # tokens at a time.
    max_rows: ClassVar[int] = 16384

    def __post_init__(self) -> None:
        routing = self.routing
        if self.count % routing.groups or routing.top_groups > routing.groups:
            raise ValueError(
                f"{self.count} experts cannot form {routing.groups} groups "
                f"of which {routing.top_groups} are chosen"
            )
        if routing.top_k - self.weighted_shared > self.count // routing.groups * routing.top_groups:
            raise ValueError(f"num_experts_per_tok {routing.top_k} exceeds the experts on offer")

    @property
    def scored(self) -> int:
        """The experts that the router scores."""
        return self.count + self.weighted_shared

    def routes_before_gather(self, placement: Placement) -> bool:
        """Whether each rank routes its own rows and sends them packed, when groups gather.

        Packed rows serve only routed experts, so every rank must then hold any shared expert whole.
        That memory is spent if its shards would be narrow, or if dense MLPs are replicated too.
        """
        if placement.world.parts == placement.attention.parts:
            return False
        is_narrow = self.shared_width <= NARROW_SHARD * placement.world.parts
        return is_narrow or placement.dense_mlp.parts == 1

    def parameters(self, hidden: int, placement: Placement) -> list[Parameter]:
        def stacked(names: MlpNames, experts: ExpertSpan, shard: Shard) -> list[Parameter]:
            one_expert = self.gated_parameters(names, hidden, self.width, shard, self.bias)
            return [parameter._replace(experts=experts) for parameter in one_expert]

        routed = ExpertSpan(self.count, placement.experts.span(self.count))
        parameters = [
            Parameter(f"{self.router}.weight", (self.scored, hidden)),
            *stacked(self.names, routed, placement.expert_width),
        ]
        if self.bias:
            parameters.append(
                Parameter(f"{self.router}.bias", (self.scored,), kind="bias", float32=True)
            )
        if self.learned_scale:
            parameters.append(norm(f"{self.router}.global_scale", 1))
        if self.routing.biased_sigmoid:
            name = f"{self.router}.e_score_correction_bias"
            parameters.append(
                Parameter(name, (self.count,), kind="bias", float32=True, padded_rows=self.scored)
            )
        # Every token takes the shared experts, so they are split by width and not by expert.
        if count := self.weighted_shared:
            parameters += stacked(SHARED_EXPERTS, ExpertSpan(count, range(count)), placement.world)
        if width := self.shared_width:
            shard = Shard(0, 1) if self.routes_before_gather(placement) else placement.world
            parameters += self.gated_parameters(self.shared_names, hidden, width, shard)
        return parameters

    def decode_cost(self, placement: Placement) -> DecodeCost:
        share = (self.routing.top_k - self.weighted_shared) / self.count
        return DecodeCost(row_shares=dict.fromkeys(self.names, share))

    def gathered_row_bytes(self, hidden: int, placement: Placement, item_size: int) -> int:
        if not self.routes_before_gather(placement):
            return hidden * item_size
        # Each choice adds an expert's id and its weight.
        values = self.format_of(self.names.gate).input_bytes(hidden, item_size)
        return round_up(values + 8 * self.routing.top_k, 16)

    def split_problem(self, placement: Placement) -> str | None:
        if self.count % placement.experts.parts:
            return f"{self.count} experts cannot be split {placement.experts.parts} ways"
        finest = placement.world if self.weighted_shared else placement.expert_width
        return self.width_problem(self.names, self.width, finest.parts)

    def activation_values(
        self, hidden: int, placement: Placement, tokens: int, gathered_rows: int
    ) -> int:
        width = len(placement.expert_width.width_span(self.width))
        values = min(gathered_rows, self.max_rows) * self.routing.top_k * (width + hidden)
        if self.routes_before_gather(placement):  # The packed rows, counted as 2-byte values.
            values += gathered_rows * self.gathered_row_bytes(hidden, placement, 2) // 2
        return values

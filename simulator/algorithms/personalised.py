"""What the methods share in which each client keeps a part of the model to itself, and the rest is averaged."""

from dataclasses import KW_ONLY, dataclass, replace

from simulator import Algorithm, FedAvg, Federation, Models, Pack, SetupContext, State, Weights, Workload, derived

PERSONAL = "personal"


@dataclass(frozen=True)
class Personalised(FedAvg):
    """`state["model"]` holds the shared part, and the personal part as every client first has it."""

    _: KW_ONLY
    personal_names: list[str] = derived()
    body_names: list[str] = derived()

    is_personal, has_global_model = True, False
    refuses = dict.fromkeys(("privacy",), "averages the personal parts into its global model, without noise")

    def keeping(self, context: SetupContext, names: list[str]) -> Algorithm:
        """For `fitted`: the algorithm in which these weights are personal."""
        return replace(self, personal_names=names, body_names=[n for n in context.weights_of("") if n not in names])

    def workload(self) -> Workload:
        return Workload(self.body_names)

    def train(self, pack: Pack, weights: Weights) -> Weights:
        return pack.fit(weights)

    def update(self, pack: Pack, model: Weights) -> Weights:
        return self.keep_personal(pack, model, self.train(pack, model | self.personal(pack, model)))

    def personal(self, pack: Pack, model: Weights) -> Weights:
        return pack.state.get(PERSONAL, {name: model[name] for name in self.personal_names})

    def keep_personal(self, pack: Pack, model: Weights, trained: Weights) -> Weights:
        """Store the personal part of `trained`, and return the update of the shared part."""
        pack.state.set(PERSONAL, {name: trained[name] for name in self.personal_names})
        return pack.difference({name: trained[name] for name in self.body_names}, model)

    def models(self, fed: Federation, state: State) -> Models:
        return Models(state["model"], lambda pack: self.personal(pack, state["model"]), "mean")


@dataclass(frozen=True)
class PersonalHead(Personalised):
    head: str | None
    """The name of the personal layer. By default, the last linear layer that `forward` calls."""

    shared = ("head",)

    def fitted(self, context: SetupContext) -> Algorithm:
        return self.keeping(context, context.weights_of(context.head(self.head)))

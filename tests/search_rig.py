"""The real search loop, study and proposer, around a child whose answers come from a function."""

from enginetune.api.spec import BackendName, Precision
from enginetune.backends.options.option import Option, OptionStage
from enginetune.store.objects import Store
from enginetune.tuning.measure.messages import Repair, Repaired
from enginetune.tuning.search.budget import Clock
from enginetune.tuning.search.loop import SearchLoop
from enginetune.tuning.search.proposer import Proposer
from enginetune.tuning.search.repairs import Repairs
from enginetune.tuning.search.space import Axis, Branch, Space
from enginetune.tuning.search.study import Study
from enginetune.tuning.search.trial import Observer
from tests.builders import evaluation, tuning_context


def axis(name, values, first_guess=None, needs=None, stage=OptionStage.BUILD, **declared):
    """An axis of an option that no back end has. `declared` are further fields of that option."""
    return Axis(Option(name, stage, "", default=values[0], **declared), values, first_guess, needs or {})


def switches(count, precisions=(Precision.FP32,), batch_sizes=(1,)):
    """A space of on/off options named o0, o1 and so on."""
    options = tuple(axis(f"o{number}", ("0", "1")) for number in range(count))
    return Space({BackendName.ONNXRUNTIME: Branch(precisions, options)}, batch_sizes, (1,), Precision.FP32)


class ScriptedChild:
    def __init__(self, evaluate, keep):
        self._evaluate, self._keep = evaluate, keep

    def ask(self, request, answer, timeout):
        return Repaired(keep=self._keep) if isinstance(request, Repair) else self._evaluate(request.candidate)


def search(store, context, space, evaluate, *, worker=0, run="run", keep=None, hints=(), **more):
    spec = context.spec
    return SearchLoop(
        spec=spec,
        study=Study(store, "study", space, spec, run, worker),
        proposer=Proposer(space, spec.objective.goal, spec.search.seed + worker, hints, spec.search.sampler),
        repairs=Repairs(context),
        child=ScriptedChild(evaluate, keep),
        clock=Clock(spec.budget),
        worker=worker,
        listener=Observer(),
        **more,
    )


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.measured = []

    def search(self, space, script=lambda _: evaluation(1), trials=60, fields=None, **arguments):
        def evaluate(chosen):
            self.measured.append(chosen)
            return script(chosen)

        context = tuning_context("control_cnn", self.folder, **{"budget": {"trials": trials}} | (fields or {}))
        return search(Store(str(self.folder / "store")), context, space, evaluate, **arguments)

    def trials(self, *arguments, **keywords):
        self.last = self.search(*arguments, **keywords)
        self.stop = self.last.run()
        return self.last.wait_for_others().trials

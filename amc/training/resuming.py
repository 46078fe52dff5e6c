"""Keep a trainer's place in the journal."""

from collections.abc import Iterator

from torch import Tensor

from amc.progress import Progress
from amc.storage.journal import Journal
from amc.training.loop import Schedule, Trainer, overwrite


def resumably(
    trainer: Trainer,
    schedule: Schedule,
    others: list[Tensor],
    journal: Journal,
    name: str,
    progress: Progress,
) -> Iterator[float]:
    """`trainer.run`, from where the entry `name` left off. Its first word is the phase.

    `others` are tensors whose values are saved and restored too, such as the optimizer's. A team
    starts from its leader's state.
    """

    def state() -> dict:
        return {"trainer": trainer.state(), "others": others, "seconds": schedule.seconds}

    saved = journal.get(name)
    if trainer.team.size > 1:
        saved = trainer.team.agree(saved or state())
    if saved:
        trainer.load(saved["trainer"])
        overwrite(others, saved["others"])
        schedule = Schedule(schedule.steps, saved["seconds"])
    del saved
    for done in trainer.run(schedule, progress, name.partition("_")[0]):
        yield done
        if done == 1 or journal.due():
            journal.put(name, state())

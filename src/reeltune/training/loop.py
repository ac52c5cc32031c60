"""The training loop. Every rank runs it."""

from contextlib import closing, nullcontext
from typing import TypedDict

from reeltune.console import progress
from reeltune.tracking.live import LiveRun
from reeltune.training.backends import kernels
from reeltune.training.memory import explaining_out_of_memory
from reeltune.training.meter import Meter
from reeltune.training.model_record import ModelRecord
from reeltune.training.parallel import Parallel
from reeltune.training.session import Session
from reeltune.training.stopping import stop_requests
from reeltune.workspace.layout import Workspace


class Outcome(TypedDict):
    is_finished: bool
    summary: str
    run_id: str | None


def train(ws: Workspace) -> Outcome:
    """Train from wherever the store has got to, until the end or until asked to stop."""
    recipe, record = ws.settings.train, ModelRecord.of(ws)
    with kernels(recipe), explaining_out_of_memory(recipe):
        parallel = Parallel(recipe)
        with LiveRun(ws, record) if parallel.is_first else nullcontext() as tracked:
            session = Session(ws, record, parallel, tracked)
            if not session.is_done:
                take_steps(session)
            summary = session.finish() if session.is_done else f"Stopped after step {session.progress.step}"
            if tracked and not session.is_done:
                tracked.close("KILLED")
    return Outcome(is_finished=session.is_done, summary=summary, run_id=tracked.id if tracked else None)


def take_steps(session: Session) -> None:
    trainer, journal, recipe = session.trainer, session.journal, session.recipe
    done, meter = session.progress.step, Meter(trainer.device)

    def is_due(every: int) -> bool:
        return every > 0 and session.progress.step % every == 0

    with (
        stop_requests() as should_stop,
        closing(session.feed.steps(done)) as steps,
        progress("Training", recipe.steps, done) as advance,
    ):
        for step in steps:
            journal.note(step, trainer.step(step))
            meter.count(step)
            if is_due(recipe.log_every):
                journal.log_losses()
                session.report(step.number, meter.read())
            if is_due(recipe.validate_every):
                session.validate()
                meter.restart()
            advance(session.note())

            is_leaving = trainer.parallel.anyone(should_stop()) or session.is_done
            if is_leaving or (is_due(recipe.checkpoint_every) and journal.last_step_was_sound()):
                session.checkpoint()
                if not trainer.parallel.anyone(should_stop()):
                    session.make_samples()
                meter.restart()
            if is_leaving:
                break

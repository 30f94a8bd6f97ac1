"""What each answer tries in a pass: gather drafts, and let the policy choose. Plain decoding has none."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from paceline.engines.drafters.base import Asking, Drafter
from paceline.engines.drafters.learnt import LearntDrafter
from paceline.engines.governor import GRAMMAR, LOOKUP, Draft, Pass
from paceline.engines.governor.splice import credit
from paceline.engines.loop.model import LoadedModel
from paceline.engines.loop.sequence import Sequence
from paceline.engines.loop.verifier import Trial, as_ints
from paceline.engines.messages import DrafterReport, Event, Notice, Progress, Tokens

_PLAIN_RUN = 2  # plain rounds before steps are queued ahead, which makes lookup lag a token
_CONSTRAINED_RUN = 16  # the same inside a grammar, where lagging costs a pass for each run of forced tokens
_BACKLOG = 32  # tokens; a drafter further behind catches up apart, so that its pass is timed alone
_CATCH_UP_CHUNK = 2048
_SLICE = 256  # tokens that a draft model reads between two rounds, so that no answer stalls for a long prompt
_SURE = 0.95  # of a lookup token, for a drafter to go on from it and not from its own
_DRAFTS_TO_JUDGE = 12  # before a pairing is doubted


def _confident(draft: Draft, least: float) -> int:
    """How many of its first tokens have at least that confidence."""
    return next((at for at, chance in enumerate(draft.confidence) if chance < least), len(draft.tokens))


def _sure_of(drafts: list[Draft]) -> list[int]:
    """The beginning of lookup's draft, as far as it is nearly certain."""
    found = next((one for one in drafts if one.source == LOOKUP), Draft(LOOKUP, []))
    return found.tokens[: min(_confident(found, _SURE), found.usable)]


class Drafting:
    def __init__(
        self, engine: LoadedModel, emit: Callable[[Event], None], announce: Callable[[Progress], None]
    ) -> None:
        self._engine, self._policy, self._emit, self._announce = engine, engine.policy, emit, announce
        self._drafters = {drafter.kind: drafter for drafter in engine.drafters}
        self._plain_run = 0
        # First tokens right, and drafts; until judged. A learnt drafter is known to be the model's own.
        self._openings = {one.kind: [0, 0] for one in engine.drafters if not isinstance(one, LearntDrafter)}
        self.reports: dict[str, DrafterReport] = {}

    def trials(self, sequences: list[Sequence], *, shared: bool) -> list[Trial]:
        """`shared` says that a prompt will be in the pass too."""
        self._policy.begin()
        self._describe(sequences)
        rows = [sequence.row for sequence in sequences]
        trials = None
        for planned in self._policy.plan(rows) if any(row.remaining > 1 for row in rows) else ():
            trials = self._draft(sequences, planned, shared)
        if trials is None:
            trials = [
                Trial(sequence, credit(draft, width), draft.tokens[:width]) if draft else Trial(sequence)
                for sequence, (draft, width) in zip(sequences, self._policy.choose(rows), strict=True)
            ]
        self._plain_run = 0 if any(len(trial.draft) for trial in trials) else self._plain_run + 1
        return trials

    def may_stay_unread(self, trials: list[Trial]) -> bool:
        """Whether to leave a pass on the device, in the hope of queueing the next behind it."""
        sequences = [trial.sequence for trial in trials]
        drafted = any(draft.source in self._drafters for draft in sequences[0].row.drafts)
        loose = all(one.constraint.is_free(1) or one.constraint.thinking for one in sequences)
        due = self._plain_run > (_PLAIN_RUN if loose else _CONSTRAINED_RUN)
        return due and self._can_run_ahead(sequences) and not drafted

    def following(self, unread: list[Trial], sequences: list[Sequence]) -> list[Trial]:
        """Plain trials on the tokens that an unread pass will give. None if it must be read first."""
        unread = [trial for trial in unread if trial.sequence.outcome is None]
        if (
            [trial.sequence for trial in unread] != sequences
            or not sequences
            or not self._stay_plain(sequences)
        ):
            return []
        return [Trial(trial.sequence, unread=trial.picked) for trial in unread]

    def _can_run_ahead(self, sequences: list[Sequence]) -> bool:
        engine = self._engine
        if engine.spec.deterministic and (
            engine.answers is not None or not all(one.constraint.is_free(1) for one in sequences)
        ):
            return False  # whether drafts lag would depend on when other requests arrive
        if engine.target.pipeline:  # the other machines are sent the tokens, so those must have been read
            return False
        return engine.rolls_back and all(sequence.remaining > 1 for sequence in sequences)

    def _stay_plain(self, sequences: list[Sequence]) -> bool:
        self._describe(sequences)
        rows = [sequence.row for sequence in sequences]
        if self._policy.plan(rows) or any(choice.width for choice in self._policy.choose(rows)):
            return False
        return self._can_run_ahead(sequences)

    def _describe(self, sequences: list[Sequence]) -> None:
        """Brings each row up to date, with the drafts that cost nothing."""
        for sequence in sequences:
            row = sequence.row
            assert sequence.state is not None
            row.kind, row.context, row.remaining = sequence.kind, len(sequence.tokens), sequence.remaining
            row.answered = len(sequence.tokens) - len(sequence.prompt.tokens)
            row.behind = {kind: session.behind for kind, session in sequence.state.sessions.items()}
            row.drafts, row.allows = [], sequence.allows
            row.follow = sequence.lookup.propose if sequence.lookup else None
            if forced := sequence.constraint.forced():
                self._offer(sequence, Draft(GRAMMAR, forced))
            if sequence.lookup is not None and (found := sequence.lookup.propose()):
                self._offer(sequence, found)

    def _offer(self, sequence: Sequence, draft: Draft) -> None:
        least = self._engine.spec.draft_min_probability * (draft.source != LOOKUP)
        draft.usable = min(_confident(draft, least), sequence.allows(draft.tokens))
        sequence.row.drafts.append(draft)

    def _draft(self, sequences: list[Sequence], planned: Pass, shared: bool) -> list[Trial] | None:
        """Adds a drafter's proposals to the rows, or gives the trials at once if nobody need look at them."""
        drafter, rows = self._drafters[planned.drafter], [sequence.row for sequence in sequences]
        asking = [
            Asking(sequence.state.sessions[drafter.kind], sequence.tokens, sequence.sampler)
            for sequence in sequences
            if sequence.state is not None
        ]
        for one, row in zip(asking, rows, strict=True):
            one.session.lead = _sure_of(row.drafts) if planned.spliced else []
        if not drafter.taps and not self._read_on(drafter, asking, shared):
            return None
        self._catch_up(drafter, asking, tuple(sequence.id for sequence in sequences))
        proposals = drafter.propose(asking, planned.depth)
        blind = planned.blind and all(sequence.constraint.is_free(planned.depth) for sequence in sequences)
        awaited = [array for proposal in proposals for array in (proposal[:1] if blind else proposal)]
        if self._engine.target.backend.gpu is not None:
            # The last round's rollback is built while the drafter runs, and runs while its drafts are read.
            mx.async_eval(awaited)
            mx.async_eval([array for one in sequences if one.state for array in one.state.target.settle()])
        if blind:
            return [
                Trial(sequence, drafter.kind, proposal.tokens[: sequence.remaining - 1])
                for sequence, proposal in zip(sequences, proposals, strict=True)
            ]
        mx.eval(awaited)
        for sequence, one, (tokens, confidence) in zip(sequences, asking, proposals, strict=True):
            lead = one.session.lead if one.session.stepwise else ()
            self._offer(
                sequence, Draft(drafter.kind, as_ints(tokens), np.nan_to_num(confidence).tolist(), lead=lead)
            )
        self._policy.drafted(rows, planned)
        return None

    def _read_on(self, drafter: Drafter, asking: list[Asking], shared: bool) -> bool:
        """Whether a draft model is near enough to draft. If not it reads a slice, unless a prompt waits."""
        session, tokens, _ = max(asking, key=lambda one: one.session.behind)
        if (behind := session.behind) <= _SLICE:
            return True
        if not shared:
            drafter.catch_up(session, tokens, _SLICE)
            mx.eval(session.arrays())
            self._policy.caught_up(drafter.kind, max(behind - session.behind, 1))
        return False

    def _catch_up(self, drafter: Drafter, asking: list[Asking], active: tuple[str, ...]) -> None:
        total = 0
        for session, tokens, _ in asking:
            while (behind := session.behind) > _BACKLOG:
                if behind > _CATCH_UP_CHUNK:
                    self._announce(
                        Progress(f"{drafter.kind} catches up", active, self._engine.allowance(512))
                    )
                drafter.catch_up(session, tokens, _CATCH_UP_CHUNK)
                mx.eval(session.arrays())
                total += behind - session.behind
        if total:
            self._policy.caught_up(drafter.kind, total)

    def verified(self, trials: list[Trial], *, shared: bool) -> None:
        """`shared` says that a prompt was in the pass too."""
        drafted = None if shared else sum(len(trial.draft) for trial in trials)
        self._policy.verified([trial.sequence.row for trial in trials], drafted)

    def committed(self, trial: Trial, event: Tokens) -> None:
        sequence = trial.sequence
        if event.tokens:
            self._count(trial, event)
        self._policy.committed(sequence.row, event.tokens, last=sequence.outcome is not None)
        sequence.row.drafts = []

    def _count(self, trial: Trial, event: Tokens) -> None:
        if event.drafter is not None:
            report = self.reports.setdefault(event.drafter, DrafterReport(rounds=0, drafted=0, accepted=0))
            report.rounds += 1
            report.drafted += event.drafted
            report.accepted += event.accepted
        if not self._openings or trial.sequence.request.adapter:  # no drafter was made for an adapter
            return
        own = [draft for draft in trial.sequence.row.drafts if not draft.groups]
        right = {draft.source: draft.tokens[0] == event.tokens[0] for draft in own}
        if event.drafter is not None:
            right.setdefault(event.drafter, event.accepted > 0)
        for kind in right.keys() & self._openings.keys():
            tally = self._openings[kind]
            tally[:] = tally[0] + right[kind], tally[1] + 1
            if tally[1] >= _DRAFTS_TO_JUDGE and tally[0] < 0.05 * tally[1]:
                del self._openings[kind]
                name, model = self._drafters[kind].name, self._engine.spec.model_id
                doubt = f"the drafter {name} was right in {tally[0]} of {tally[1]} drafts for {model}"
                self._emit(Notice(f"{doubt}; check that it was made for this model and version"))

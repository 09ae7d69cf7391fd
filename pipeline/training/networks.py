"""Training whole networks: chains dealt over the ranks, and their draws published as members."""

from collections.abc import Mapping
from dataclasses import replace

from pipeline.distributed import ProcessGroup
from pipeline.models.checkpoints import read_checkpoint
from pipeline.models.member_check import member_damage
from pipeline.models.members import keep_member, member_spec
from pipeline.progress import Progress
from pipeline.training.advice import advise_after
from pipeline.training.chains import plan_course, train_chains
from pipeline.training.config import training_folder
from pipeline.training.journal import ChainJournal
from pipeline.training.schedule import Draw
from pipeline.training.work import Work, keep_images, publish, validation_rows
from store.db.files import Files
from store.db.reader import Store
from store.records import Epoch, Member, RunRecord


def train_networks(
    work: Work, draws: list[Draw], ranks: ProcessGroup, progress: Progress
) -> tuple[RunRecord | None, list[str]]:
    """The run, if it has gained members, and the messages of the chains that diverged."""
    job, files, recipe = work.job, work.files, work.recipe
    new, folder = draws[len(work.members) :], training_folder(files, job.run, recipe)
    journals = {draw.chain: ChainJournal(folder, draw.chain) for draw in draws}
    if replaced := work.replaced:
        ranks.broadcast(lambda: _forget_damaged(files, replaced, journals))
    unfinished = ranks.broadcast(lambda: _unfinished(journals, new, progress))
    course = plan_course(recipe, job.compute, folder, progress) if unfinished else None
    facts = ranks.broadcast(lambda: keep_images(work, course, progress))
    if course and (validator := course.validator):
        digests = validator.feed.digests
        assert digests is not None
        rows = ranks.broadcast(lambda: validation_rows(work, digests, progress))
        course = replace(course, validator=replace(validator, rows=rows))
    chains, subgroup = ranks.assign_chains(unfinished, job.compute.device)
    mine = [journals[chain] for chain in chains]
    faults = train_chains(job.run, recipe, course, mine, subgroup, progress) if course else []
    faults = list(dict.fromkeys(fault for each in ranks.all_gather(faults) for fault in each))

    def finish() -> RunRecord | None:
        histories = _histories(files, work.grown, journals, new)
        advise_after(recipe, {chain: histories[chain] for chain in unfinished}, progress)
        made = [draw for draw in new if journals[draw.chain].weights(draw.epoch).exists()]
        if not made or (faults and work.replaced):
            return None
        members = _members_of(work, made, journals, histories)
        epochs = [epoch for history in histories.values() for epoch in history]
        return publish(work, members, epochs, facts)

    return ranks.broadcast(finish), faults


def _forget_damaged(files: Files, run: RunRecord, journals: Mapping[int, ChainJournal]) -> None:
    """Draws of store format 1 have no hash, so only their members' digests show damage."""
    for member in run.members:
        journal = journals.get(member.chain or 0)
        if journal and not member_spec(member).checksum and member_damage(files, run.run, member):
            journal.forget()


def _unfinished(
    journals: Mapping[int, ChainJournal], draws: list[Draw], progress: Progress
) -> list[int]:
    """The chains that have yet to give these draws. A damaged one starts again."""
    chains = sorted({draw.chain for draw in draws})
    for chain in chains:
        journal = journals[chain]
        journal.tidy()
        if not journal.is_whole(draw.epoch for draw in draws if draw.chain == chain):
            progress.note(f"Files of chain {chain} are missing or damaged, so it starts again.")
            journal.forget()
    return [chain for chain in chains if not journals[chain].finished]


def _histories(
    files: Files, grown: RunRecord | None, journals: Mapping[int, ChainJournal], new: list[Draw]
) -> dict[int, list[Epoch]]:
    """Each chain's epochs. Those of a chain that gives no new member are in the store."""
    stored: list[Epoch] = []
    if grown:
        with Store.open(files.database) as store:
            stored = store.epochs(grown.run)
    giving = {draw.chain for draw in new}
    known = {chain: [each for each in stored if each.chain == chain] for chain in sorted(journals)}
    return {
        chain: epochs if epochs and chain not in giving else journals[chain].history()
        for chain, epochs in known.items()
    }


def _members_of(
    work: Work,
    draws: list[Draw],
    journals: Mapping[int, ChainJournal],
    histories: Mapping[int, list[Epoch]],
) -> list[Member]:
    """The run's members, and one more for each draw."""
    recipe, members = work.recipe, work.members
    settings, spec = recipe.settings, recipe.spec
    if members:
        # New members must give the same kind of features as those that the run has.
        spec = member_spec(members[0]).model_copy(update={"arch": spec.arch})
    for chain, epoch in draws:
        path = journals[chain].weights(epoch)
        member = keep_member(
            work.files,
            work.job.run,
            recipe.architecture,
            spec,
            read_checkpoint(path),
            members,
            path,
        )
        members.append(
            replace(
                member,
                seed=recipe.seed(chain),
                chain=chain,
                epoch=epoch,
                undef_bias=histories[chain][epoch - 1].undef_bias,
                annotators=settings.annotators if settings.method == "bayes-oe" else None,
            )
        )
    return members

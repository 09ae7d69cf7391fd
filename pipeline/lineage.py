"""The images that a warm start's ancestors learned from, which its own weights have thus seen.

A warm start lists them in its config under `ancestors`, and keeps their digests among its own, so
that it still knows them when its parent has been removed or replaced.
"""

from dataclasses import dataclass, replace
from typing import Literal

from pipeline.training_images import Digests, fit_digests, kept_digests, save_digests
from store.db.files import Files, key
from store.db.reader import Store, find_run
from store.errors import UserError
from store.records import RunRecord
from store.wording import command

_TITLES = {"data": "training data", "fit": "fit data", "outliers": "outliers"}


@dataclass(frozen=True)
class Inherited:
    """One set of images of an ancestor."""

    run: str
    setting: str
    """`data`, `outliers` or `fit`."""
    fingerprint: str
    digests: Digests | None

    @property
    def title(self) -> str:
        return f"the {_TITLES[self.setting]} of {self.run!r}"

    @property
    def role(self) -> Literal["training", "outliers"]:
        return "outliers" if self.setting == "outliers" else "training"


def inherited_images(files: Files, run: RunRecord) -> list[Inherited]:
    """The images of a run's parent, and of all its ancestors, that are not the run's own."""
    own = _learned_from(run).items()
    return [
        each for each in _of_ancestors(files, run) if (each.setting, each.fingerprint) not in own
    ]


def images_learned_from(files: Files, run: RunRecord) -> list[Inherited]:
    """The images of a run's own training here, and those of its ancestors."""
    return _own(files, run) + inherited_images(files, run)


def sources_of(files: Files, fingerprint: str) -> list[str]:
    """The texts of the sources with which any run was trained or fitted on these very images."""
    with Store.open(files.database) as store:
        runs = store.runs()
    found = []
    for run in runs:
        found += [run.config[n] for n, known in _learned_from(run).items() if known == fingerprint]
        if (fit := run.scoring.get("fit")) and fit["fingerprint"] == fingerprint:
            found.append(fit["source"])
    return list(dict.fromkeys(found))


def inherit_images(files: Files, parent: RunRecord, child: str) -> list[dict[str, str]]:
    """Copy the digests of all that the parent has seen, and return the child's `ancestors`."""
    seen = _seen_by(files, parent)
    for each in seen:
        if each.digests is None:
            raise UserError(
                f"The digests of {each.title} are missing or damaged, and a warm start must know "
                f"those images. Rebuild them: {command('score', parent.run)}"
            )
        save_digests(files, child, each.fingerprint, each.digests)
    return [{"run": e.run, "setting": e.setting, "fingerprint": e.fingerprint} for e in seen]


def _learned_from(run: RunRecord) -> dict[str, str]:
    known = run.config.get("fingerprints", {})
    return {setting: known[setting] for setting in ("data", "outliers") if setting in known}


def _own(files: Files, run: RunRecord) -> list[Inherited]:
    own = []
    for setting, fingerprint in _learned_from(run).items():
        digests = kept_digests(files, run.run, fingerprint)
        if digests is None and (run.scoring.get("fit") or {}).get("fingerprint") == fingerprint:
            digests = fit_digests(files, run)
        own.append(Inherited(run.run, setting, fingerprint, digests))
    return own


def _seen_by(files: Files, run: RunRecord) -> list[Inherited]:
    own = _own(files, run)
    # Of a network that was trained elsewhere, the fit data is all that is known of its training.
    if not own and (fit := run.scoring.get("fit")):
        own.append(Inherited(run.run, "fit", fit["fingerprint"], fit_digests(files, run)))
    return own + _of_ancestors(files, run)


def _of_ancestors(files: Files, run: RunRecord) -> list[Inherited]:
    found = {
        (each["setting"], each["fingerprint"]): Inherited(
            **each, digests=kept_digests(files, run.run, each["fingerprint"])
        )
        for each in run.config.get("ancestors", [])
    }
    # Older warm starts have no list, and a registered parent may have got its fit data since.
    if parent := stored_parent(files, run):
        for each in _seen_by(files, parent):
            known = found.get((each.setting, each.fingerprint), each)
            copies = each.digests, kept_digests(files, run.run, each.fingerprint)
            digests = next((copy for copy in copies if copy is not None), None)
            found[each.setting, each.fingerprint] = replace(known, digests=digests)
    return list(found.values())


def member_hashes(run: RunRecord) -> list[str]:
    """The hash of a run's members, and then what that was each time the run had fewer."""
    digests = [member.digest for member in run.members]
    return [key(digests[:count]) for count in range(len(digests), 0, -1)]


def stored_parent(files: Files, run: RunRecord) -> RunRecord | None:
    """The run that this one started from, unless it has been removed or replaced since."""
    name = run.config.get("init")
    parent = find_run(files.database, name) if name not in (None, run.run) else None
    if parent and run.config["inputs"]["init"] in member_hashes(parent):
        return parent
    return None

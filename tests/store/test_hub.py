"""The cycle, through the real client."""

import copy
import itertools
import json
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plimsoll import CheckpointError, InputError
from plimsoll.hub import retries
from plimsoll.hub.pace import HEARTBEAT_SECONDS
from plimsoll.hub.repo import PublicRepoError
from plimsoll.hub.retries import HubError
from plimsoll.kaggle.heartbeat import Heartbeat
from plimsoll.storage.files import DamageError
from plimsoll.store.local import LocalStore
from plimsoll.store.logs import MetricsLog
from plimsoll.store.mirror import HubMirror
from plimsoll.store.remote import HubStore, SecondWriterError
from plimsoll.store.retention import Retention
from support.hub import TOKEN, corrupt, drop, land_then, refuse, slow
from support.stores import REPO, WEIGHT_BYTES, commit, events, hub_folders, hub_pointer, hub_steps, log_step

_folders = itertools.count()


class Session:
    """One launch of a run, by default on an empty disk."""

    def __init__(self, root=None, keep=2, patience=5.0, method="download", **policy):
        self.local = LocalStore(Path(root or f"disk-{next(_folders)}"))
        self.local.root.mkdir(exist_ok=True)
        self.mirror = HubMirror(self.local, HubStore(REPO, patience, method))
        self.origin = self.mirror.newest()
        self.log = MetricsLog(self.local.root)
        self.log.rewind(0, self.origin.manifest.metrics if self.origin else {}, self.local.root)
        self.retention = Retention(keep)
        self.local.begin()
        self.mirror.begin(self.origin, self.retention, **policy)

    def proven(self, checkpoint):
        self.mirror.offer(checkpoint)
        self.local.prune(checkpoint, self.retention, spare=self.mirror.pending())

    def secure(self, checkpoint):
        self.mirror.upload_now(checkpoint, is_healthy=True)
        self.local.prune(checkpoint, self.retention)

    def save(self, step, **fields):
        log_step(self.local.root, step)
        return commit(self.local, step, metrics=self.log.seal(), **fields)

    def push(self, *steps, **fields):
        for step in steps:
            self.secure(self.save(step, **fields))
            self.mirror.poll()
        return self

    def steps(self):
        return sorted(each.manifest.step for each in self.local.catalogue().checkpoints)


def held(hub, route):
    """Keeps the next request of a route waiting. Returns the events that it has arrived, and that it may go on."""
    arrived, released = threading.Event(), threading.Event()

    def hold(request, serve):
        arrived.set()
        released.wait(60)
        return serve()

    hub.fail(route, hold)
    return arrived, released


def test_a_cycle_has_four_commits_however_many_files_and_an_empty_disk_resumes_from_it(hub):
    session = Session().push(1, 2)
    before = hub.count("commit")
    session.push(3, files={f"part-{n}.safetensors": b"%d" % n for n in range(40)})
    assert hub.count("commit") - before == 4
    assert hub.repo(REPO).private
    assert (hub_pointer(hub)["step"], hub_pointer(hub)["previous"]["step"], hub_steps(hub)) == (3, 2, [2, 3])
    cold = Session()
    assert cold.origin.manifest_sha256 == hub_pointer(hub)["manifest_sha256"]
    assert (
        list(HubStore(REPO, 1).metric_lines()) == list(cold.local.metric_lines()) == list(session.local.metric_lines())
    )


def requests_of_a_cycle(hub):
    """Sets up a Hub with two checkpoints, and gives its state, the run's disk, and the length of the next cycle."""
    session = Session("template").push(1, 2)
    state = copy.deepcopy(hub.routes.repos)
    shutil.copytree("template", "disk")
    first = len(hub.requests)
    session.push(3)
    return state, len(hub.requests) - first


def restored(hub, state, **options):
    hub.heal()
    hub.routes.repos = copy.deepcopy(state)
    return Session(shutil.copytree("disk", f"disk-{next(_folders)}"), **options)


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.slow
def test_a_death_at_every_request_leaves_a_pointer_that_verifies_and_nothing_behind(hub, lands):
    state, length = requests_of_a_cycle(hub)
    reached = set()
    for index in range(length):
        session = restored(hub, state, patience=0)
        fatal, silence = len(hub.requests) + index, refuse(418)
        hub.fail(lambda request, fatal=fatal: request.number == fatal, land_then(silence) if lands else silence)
        hub.fail(lambda request, fatal=fatal: request.number > fatal, silence, times=None)
        try:
            session.push(3)
        except HubError:
            assert session.steps() == [1, 2, 3]
        hub.heal()
        step = hub_pointer(hub)["step"]
        reached.add(step)
        cold = Session()
        assert cold.origin.manifest.step == step
        cold.push(4)
        assert (hub_steps(hub), hub.repo(REPO).stored_bytes) == ([step, 4], 2 * WEIGHT_BYTES)
    assert reached == {2, 3}


@pytest.mark.parametrize("fault", [refuse(500), land_then(drop), corrupt], ids=["500", "lands", "corrupt"])
def test_a_fault_at_every_request_is_survived(hub, fault, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    state, length = requests_of_a_cycle(hub)
    for index in range(length):
        session = restored(hub, state)
        chosen = len(hub.requests) + index
        hub.fail(lambda request, chosen=chosen: request.number == chosen, fault)
        session.push(3)
        assert (hub_pointer(hub)["step"], hub_folders(hub)) == (3, ["step-00000002", "step-00000003"])
        assert hub.repo(REPO).stored_bytes == 2 * WEIGHT_BYTES


FAULTS = st.sampled_from([refuse(500), refuse(418), drop, land_then(drop), land_then(refuse(418)), corrupt])


@settings(max_examples=15, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.booleans(), st.dictionaries(st.integers(0, 45), FAULTS, max_size=4)), max_size=4))
def test_under_any_faults_the_pointer_verifies_and_never_goes_back(hub, monkeypatch, pushes):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    hub.routes.repos.clear()
    session = Session().push(1)
    for step, (is_cold, faults) in enumerate(pushes, start=2):
        session, before = Session() if is_cold else session, hub_pointer(hub)
        for offset, fault in faults.items():
            number = len(hub.requests) + offset
            hub.fail(lambda request, number=number: request.number == number, fault)
        with suppress(HubError):
            session.push(step)
            assert hub_pointer(hub)["step"] == step
        hub.heal()
        assert (after := hub_pointer(hub)) == before or after["generation"] > before["generation"]
        assert after["step"] in (before["step"], step)
    Session().push(10, 11)
    assert (hub_steps(hub), hub.repo(REPO).stored_bytes) == ([10, 11], 2 * WEIGHT_BYTES)


def test_a_commit_that_lands_and_then_times_out(hub, monkeypatch):
    monkeypatch.setattr(retries, "TIMEOUT_SECONDS", 0.5)
    session = Session().push(1)
    hub.fail("commit", land_then(slow(0.7)), times=3)
    session.push(2)
    assert (hub_pointer(hub)["step"], hub_steps(hub)) == (2, [1, 2])


def test_the_wait_that_a_429_asks_for_is_honoured_whatever_the_patience(hub):
    session = Session(patience=0.2)
    hub.fail("commit", refuse(429, Retry_After=1))
    session.push(1)
    refused, after = next(pair for pair in itertools.pairwise(hub.requests) if pair[0].status == 429)
    assert after.time - refused.time >= 1
    assert hub_pointer(hub)["step"] == 1


def test_bytes_that_always_arrive_wrong_are_never_pointed_to(hub):
    session = Session(keep=1, hands_over=True).push(1)
    hub.fail("put", corrupt, times=None)
    with pytest.raises(HubError, match=r"Step 2 is verified in .*does not match its SHA-256, after 3 uploads"):
        session.push(2)
    assert (hub_pointer(hub)["step"], session.steps()) == (1, [2])


def test_checking_by_metadata_downloads_no_weights_and_a_resume_still_hashes_them(hub, caplog):
    session = Session(method="metadata").push(1)
    hub.fail("put", corrupt)
    session.push(2)
    assert not any(request.route == "resolve" and "weights" in request.path for request in hub.requests)
    cold = Session(method="metadata")
    assert cold.origin.manifest.step == 1
    assert "owner/run/checkpoints/step-00000002 is damaged" in caplog.text
    cold.push(2)
    assert (hub_pointer(hub)["step"], hub_folders(hub)) == (2, ["step-00000001", "step-00000002-2"])


def test_files_that_the_repo_ignores_are_an_error(hub):
    session = Session()
    hub.repo(REPO).write(".gitignore", b"*.safetensors")
    with pytest.raises(HubError, match=r"weights.safetensors is missing.*\n.*gitignore"):
        session.push(1)


def test_pruning_frees_quota_and_spares_what_is_shared_pinned_or_foreign(hub):
    repo, shared = hub.create(REPO), {"tokenizer.safetensors": b"the same in all"}
    repo.write("checkpoints/mine.safetensors", b"a user's file", large=True)
    hub.routes.quota = 5 * WEIGHT_BYTES + 100
    session = Session().push(1, files=shared)
    repo.refs["a-users-branch"] = repo.refs["main"]
    session.push(2, files=shared, milestone=True)
    repo.write("checkpoints/step-00000003/notes.txt", b"mine too")
    session.push(*range(3, 11), files=shared)
    assert hub_pointer(hub)["step"] == 10
    assert hub_folders(hub) == ["mine.safetensors", *(f"step-{step:08d}" for step in (2, 3, 9, 10))]
    assert repo.read("checkpoints/step-00000001/weights.safetensors", "a-users-branch").startswith(b"ours 1 ")
    assert repo.stored_bytes == 4 * WEIGHT_BYTES + len(b"the same in all" + b"a user's file")
    assert sum(path.startswith("metrics/") for path in repo.tree()) <= 6


def test_a_users_files_in_a_checkpoints_folder_neither_go_up_nor_are_pruned(hub):
    session, folder = Session(keep=1), "checkpoints/step-00000001"
    first = session.save(1, files={"config.json": b"ours"})
    (first.folder / "diary.txt").write_text("secret")
    (session.local.root / "probe.json").write_text("mine")
    session.secure(first)
    repo = hub.repo(REPO)
    assert not {f"{folder}/diary.txt", "probe.json"} & repo.tree().keys()
    mine = {f"{folder}/{name}": name.encode()[:4] for name in ("notes.txt", "config.json", "weights.safetensors")}
    for path, content in mine.items():
        repo.write(path, content, large=path.endswith(".safetensors"))
    session.push(2)
    assert {path: repo.read(path) for path in repo.tree() if path.startswith(folder)} == mine
    assert repo.stored_bytes == WEIGHT_BYTES + 4
    pruned = [(each["place"], each["path"], each["reason"]) for each in events(session.local.root, "prune")]
    assert pruned == [("hub", folder, "superseded"), ("disk", folder, "superseded")]


@pytest.mark.parametrize("name", ["events.jsonl", "probe.json"])
def test_a_users_file_that_a_push_would_overwrite_is_refused(hub, name):
    hub.create(REPO).write(name, b'{"mine": 1}')
    with pytest.raises(InputError, match=f"has {name}, which a run would overwrite"):
        Session()
    assert hub.count("commit") == 0


@pytest.mark.parametrize("route", ["info", "put"])
def test_a_repo_that_turns_public_gets_nothing_more_until_it_is_private_again(hub, route):
    def turn_public(request, serve):
        hub.repo(REPO).private = False
        return serve()

    session, heartbeat = Session().push(1), Heartbeat(REPO, "job", "id", lambda: "later", interval=1e6)
    heartbeat.start()
    hub.fail(route, turn_public)
    with pytest.raises(PublicRepoError, match=r"Step 2 is verified in .* is public.*\n.*--public") as refusal:
        session.push(2)
    assert refusal.value.exit_status == 2
    heartbeat.end(0)
    assert json.loads(hub.repo(REPO).read("sessions/job.json", "kaggle-heartbeat"))["exit_status"] is None
    assert "checkpoints/step-00000002/weights.safetensors" not in hub.repo(REPO).tree()
    hub.repo(REPO).private = True
    session.push(3)
    assert hub_steps(hub) == [1, 3]


def test_a_heartbeat_carries_no_credential(hub):
    other = "hf_" + "a1" * 17
    heartbeat = Heartbeat(REPO, "job", "id", lambda: f"{TOKEN} {other} (https://ann:pw@host/blob?Signature=s) end")
    heartbeat.start()
    heartbeat.end(0)
    beat = json.loads(hub.repo(REPO).read("sessions/job.json", "kaggle-heartbeat"))
    assert beat["log"] == "(the token) (the token) (https://host/blob) end"


def test_a_push_asks_as_much_beside_many_checkpoints_as_beside_few(hub):
    session, asked = Session(keep=900), []
    for step in range(1, 16):
        first = len(hub.requests)
        session.push(step, files={f"{n}.safetensors": b"same" for n in range(2)})
        asked.append([each.route for each in hub.requests[first:] if each.route in ("tree", "paths_info", "info")])
    assert len(hub.repo(REPO).tree()) > 75  # A listing's page has 50.
    assert asked[-1] == asked[2]


def test_a_full_quota_is_explained_and_the_last_copy_stays(hub):
    session = Session().push(1)
    hub.routes.quota = WEIGHT_BYTES
    with pytest.raises(HubError, match=r"quota is used up.*\n.*--hub-keep"):
        session.push(2)
    assert hub_pointer(hub)["step"] == 1


def test_nothing_is_purged_if_a_listing_fails(hub):
    session = Session(keep=1, patience=0).push(1)
    hub.fail("refs", refuse(500), times=None)
    session.push(2)
    assert (hub_steps(hub), hub.count("purge")) == ([1, 2], 0)


@pytest.mark.parametrize("route", [None, "commit", "put"])
def test_a_second_writer_is_stopped_and_leaves_no_trace(hub, route):
    first = Session().push(1)
    second = Session()
    late = second.save(2, files={"other.safetensors": b"second"})
    if route:
        arrived, released = held(hub, route)
        second.proven(late)
        assert arrived.wait(60)
    first.push(2)
    winner = hub_pointer(hub)
    if route:
        released.set()
    with pytest.raises(SecondWriterError, match=r"moved latest\.json to step 2"):
        second.secure(late)
    assert hub_pointer(hub) == winner
    first.push(3, 4)
    assert (hub_steps(hub), hub.repo(REPO).stored_bytes) == ([3, 4], 2 * WEIGHT_BYTES)


def test_an_unrelated_commit_is_no_second_writer(hub):
    def after_an_edit(request, serve):
        hub.repo(REPO).write("README.md", b"%d" % request.number)
        return serve()

    session = Session(keep=1).push(1)
    hub.fail(lambda request: request.route == "commit" and hub.count("commit") % 2, after_an_edit, times=None)
    session.push(2)
    assert (hub_pointer(hub)["step"], hub_steps(hub)) == (2, [2])


def test_with_slow_uploads_the_newest_goes_next_but_no_milestone_is_passed_over(hub, caplog):
    session = Session(keep=1)
    arrived, released = held(hub, "put")
    for step in range(1, 7):
        session.proven(session.save(step, milestone=step == 3))
        assert arrived.wait(60)
    assert session.steps() == [1, 3, 6]
    released.set()
    session.push(7)
    pointed = [int(text.split()[-1]) for text in hub.repo(REPO).messages if text.startswith("Point")]
    assert pointed in ([1, 3, 7], [1, 3, 6, 7])
    assert (hub_steps(hub), session.steps()) == ([3, 7], [3, 7])
    assert "step 5 goes next, and step 4 is not pushed" in caplog.text


def test_a_start_pushes_what_the_last_one_could_not(hub):
    session = Session("disk", keep=1).push(1)
    session.save(2, milestone=True)
    session.save(3)
    Session("disk", keep=1).push(4)
    assert hub_steps(hub) == [2, 4]


def test_the_copy_with_more_work_in_it_wins(hub):
    home = Session("home").push(10)
    for step in range(11, 20):
        home.save(step)
    generations = [hub_pointer(hub)["generation"]]
    Session().push(100)
    generations.append(hub_pointer(hub)["generation"])
    home = Session("home")
    assert home.origin.manifest.step == 100
    home.save(101)
    assert Session("home").push(102).origin.manifest.step == 101
    assert generations[0] < generations[1] < hub_pointer(hub)["generation"]


def test_damage_on_the_hub_is_not_forgotten_by_a_launch_that_dies_at_once(hub):
    """Or the damaged checkpoint would count among those kept, and an intact one would be pruned in its place."""
    Session().push(1, 2)
    hub.repo(REPO).flip_a_byte("checkpoints/step-00000002/weights.safetensors")
    hub.fail("commit", slow(0.3), times=3)
    dying = Session("disk")
    dying.mirror.close()
    assert hub_pointer(hub)["step"] == dying.origin.manifest.step == 1
    Session("disk").push(3)
    assert hub_steps(hub) == [1, 3]


@pytest.mark.parametrize("next_disk", ["disk", None])
def test_nor_is_it_forgotten_if_the_pointer_could_not_go_back(hub, next_disk):
    Session().push(1, 2)
    hub.repo(REPO).flip_a_byte("checkpoints/step-00000002/weights.safetensors")
    hub.fail(lambda request: request.route == "commit" and b"Point to" in request.body, refuse(503), times=None)
    Session("disk", patience=0).save(3)
    assert json.loads(hub.repo(REPO).read("latest.json"))["step"] == 2
    hub.heal()
    session = Session(next_disk)
    session.secure(session.origin if next_disk else session.save(3))
    assert hub_steps(hub) == [1, 3]


def test_a_retreat_during_an_outage_is_not_forgotten_either(hub):
    session = Session("disk", patience=0).push(4, 6)
    hub.fail("commit", refuse(503), times=None)
    session.mirror.roll_back("ours", 5)
    session.save(8)
    hub.heal()
    session = Session("disk")
    session.secure(session.origin)
    assert session.steps() == hub_steps(hub) == [4, 8]


def test_a_damaged_local_copy_is_replaced_by_the_hubs(hub, caplog):
    Session("disk").push(1, 2)
    Path("disk/checkpoints/step-00000002/cursor.json").unlink()
    assert Session("disk").origin.folder.name == "step-00000002-2"
    assert "Taking the Hub's copy" in caplog.text


@pytest.mark.parametrize("route", ["info", "tree", "resolve"])
@pytest.mark.parametrize("fault", [refuse(401), refuse(429), refuse(503), drop], ids=["401", "429", "503", "drop"])
def test_a_fault_at_the_start_is_never_no_checkpoint(hub, route, fault, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    Session().push(1)
    hub.fail(route, fault, times=None)
    with pytest.raises(HubError):
        Session(patience=0.05)


@pytest.mark.parametrize("name", ["weights.safetensors", "cursor.json", "manifest.json"])
@pytest.mark.parametrize("damage", [lambda repo, path: repo.flip_a_byte(path), lambda repo, p: repo.write(p, None)])
def test_a_pointer_whose_bytes_are_wrong_or_missing_is_never_step_0(hub, name, damage):
    Session().push(1)
    damage(hub.repo(REPO), f"checkpoints/step-00000001/{name}")
    with pytest.raises(CheckpointError, match="no checkpoint of it is intact"):
        Session()
    store = HubStore(REPO, 1)
    with pytest.raises(DamageError, match=name):
        store.verify(store.catalogue().pointer.reference)


@pytest.mark.parametrize("content", [None, b"{", b'{"path": "../x"}'])
def test_without_a_readable_pointer_the_newest_intact_checkpoint_is_used(hub, content, caplog):
    Session().push(1, 2)
    hub.repo(REPO).write("latest.json", content)
    assert Session().push(3).origin.manifest.step == 2
    assert "latest.json is missing or damaged" in caplog.text
    assert hub_steps(hub) == [2, 3]


def test_two_runs_are_never_mixed(hub):
    session = Session().push(1)
    commit(LocalStore(Path("theirs")), 5, run_id="theirs")
    with pytest.raises(CheckpointError, match="holds another run"):
        Session("theirs")
    with pytest.raises(CheckpointError, match="--resume never would overwrite"):
        session.mirror.admit(None)


@pytest.mark.parametrize("disk", ["disk", None])
def test_a_later_start_does_not_keep_what_a_retreat_left_behind(hub, disk):
    Session("disk").push(4, 6).mirror.roll_back("ours", 5)
    assert Session(disk).push(12).steps() == hub_steps(hub) == [4, 12]


def test_a_retreat_finds_its_checkpoint_on_the_hub_and_moves_the_pointer_there(hub):
    session = Session(hands_over=True).push(2, 4)
    before = hub_pointer(hub)["generation"]
    assert session.steps() == []
    assert session.mirror.roll_back("ours", 3).manifest.step == 2
    assert hub_pointer(hub)["step"] == Session().origin.manifest.step == 2
    assert hub_pointer(hub)["generation"] > before
    session.push(3)
    assert hub_steps(hub) == [2, 3]


@pytest.fixture
def clock(hub):
    with hub.limiting_commits() as clock:
        yield clock


def let_pushes_end():
    for thread in threading.enumerate():
        if thread.name == "plimsoll-push":
            thread.join()


def train_for(session, clock, steps, milestones=0, beat=lambda: None):
    """A minute a step, each of which is saved. Gives the step that is on the Hub after each."""
    on_hub = []
    for step in steps:
        clock.advance(60)
        if clock.elapsed % HEARTBEAT_SECONDS == 0:
            beat()
        session.mirror.poll()
        let_pushes_end()
        session.proven(session.save(step, milestone=bool(milestones) and step % milestones == 0))
        let_pushes_end()
        on_hub.append(session.mirror.pushed_step)
    return on_hub


def test_a_save_every_minute_and_heartbeats_leave_room_for_the_last_push(hub, clock):
    session, heartbeat = Session(), Heartbeat(REPO, "job", "id", lambda: str(clock.elapsed), interval=1e6)
    heartbeat.start()
    on_hub = train_for(session, clock, range(1, 60), milestones=4, beat=lambda: heartbeat._beat(None))
    session.push(60)
    heartbeat.end(0)
    assert (hub_pointer(hub)["step"], clock.elapsed) == (60, 59 * 60)
    assert len(hub.routes.commit_times) <= 128 - 20
    assert on_hub[:6] == [1, 2, 3, 4, 5, 6]
    assert max(step - pushed for step, pushed in enumerate(on_hub, start=1)) <= 5
    assert set(range(4, 60, 4)) < set(hub_steps(hub))


def test_a_stop_takes_all_waiting_milestones_along_in_one_push(hub, clock, caplog):
    session = Session(keep=1, hands_over=True).push(*range(1, 7))
    before = hub.count("commit")
    for step in range(7, 47):
        session.proven(session.save(step, milestone=True))
    session.push(47)
    assert hub.count("commit") - before == 4
    assert (hub_pointer(hub)["step"], hub_steps(hub), session.steps()) == (47, list(range(7, 48)), [])
    store = HubStore(REPO, 1)
    assert store.verify(store.catalogue().checkpoints[-1].reference).manifest.step == 7
    assert "slower than saves" not in caplog.text


def test_milestones_outlast_a_shared_push_that_fails(hub, clock):
    session = Session(keep=1, patience=0).push(*range(1, 7))
    for step in (7, 8, 9):
        session.proven(session.save(step, milestone=step < 9))
    hub.fail("put", refuse(418))
    clock.advance(300)
    session.mirror.poll()
    let_pushes_end()
    assert hub_pointer(hub)["step"] == 6
    session.push(10)
    assert (hub_steps(hub), hub.repo(REPO).stored_bytes) == ([7, 8, 10], 3 * WEIGHT_BYTES)


@pytest.mark.parametrize(("is_killed", "minutes"), [(True, 1), (False, 4)])
def test_a_run_that_is_launched_again_and_again_stays_under_the_limit(hub, clock, is_killed, minutes):
    heartbeat = Heartbeat(REPO, "job", "id", lambda: str(clock.elapsed), interval=1e6)
    heartbeat.start()
    if is_killed:
        hub.fail(lambda request: request.route == "commit" and b"Point to" in request.body, land_then(drop), times=None)
    for minute in range(1, 60):
        clock.advance(60)
        if clock.elapsed % HEARTBEAT_SECONDS == 0:
            heartbeat._beat(None)
        if minute % minutes == 0:
            session = Session("disk", patience=0)
            (session.proven if is_killed else session.secure)(session.save(minute))
            let_pushes_end()
    assert hub_pointer(hub)["step"] >= 52
    hub.heal()
    Session("disk").push(60)
    heartbeat.end(0)
    assert (hub_pointer(hub)["step"], clock.elapsed) == (60, 59 * 60)
    assert len(hub.routes.commit_times) <= 128 - 10


def test_a_start_on_an_empty_disk_counts_the_pushes_of_the_one_before(hub, clock):
    Session().push(*range(1, 7))
    assert train_for(Session(), clock, range(7, 12)) == [6, 6, 6, 6, 10]


@pytest.mark.parametrize(("used_at", "waited"), [(0, 3600), (-35 * 60, 25 * 60)])
def test_the_last_push_sits_out_a_limit_that_others_have_used_up(hub, clock, used_at, waited):
    session = Session(patience=0)
    hub.routes.commit_times[:] = [clock.time() + used_at] * 128
    session.push(1)
    assert (hub_pointer(hub)["step"], clock.elapsed) == (1, waited)
    assert sum(request.status == 429 for request in hub.requests) == 1


@pytest.mark.parametrize(
    ("advice", "seconds"),
    [("in 30 seconds", 30), ("in less than a minute", 60), ("in about an hour", 3600), ("later", 60)],
)
def test_the_wait_in_a_429s_message_is_kept_also_after_a_long_upload(hub, clock, advice, seconds):
    limit = refuse(429, f"You have exceeded the rate limit for repository commits. You can retry this action {advice}.")
    session = Session()
    hub.fail("commit", lambda request, serve: clock.advance(1000) or limit(request, serve))
    hub.fail("commit", refuse(503))
    session.push(1)
    assert clock.elapsed == pytest.approx(1000 + seconds, abs=1)


def test_patience_counts_from_the_first_failure_after_a_slow_upload_or_download(hub, clock):
    def slowly(then):
        return lambda request, serve: clock.advance(9) or then(request, serve)

    session = Session(patience=5)
    hub.fail("put", slowly(lambda request, serve: serve()))
    hub.fail(lambda request: request.route == "commit" and b"Upload step" in request.body, refuse(504))
    hub.fail(lambda request: request.route == "resolve" and "weights" in request.path, slowly(refuse(504)))
    session.push(1)
    assert (hub_pointer(hub)["step"], sum(request.status == 504 for request in hub.requests)) == (1, 2)


def test_a_limit_that_never_lifts_is_named(hub, clock):
    session = Session()
    hub.fail("commit", refuse(429, "You can retry this action in about 1 hour."), times=None)
    with pytest.raises(HubError, match=r"HTTP 429.*\n.*rate limit"):
        session.push(1)
    assert 3600 < clock.elapsed < 2 * 3600

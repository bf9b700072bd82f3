"""The core's queue with the worker's real stages. The core is a fake: a CPU has no sleep mode."""

import asyncio
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from vllm import envs
from vllm.multimodal.inputs import MultiModalKwargsItem

from vllm_tofu.errors import TofuError
from vllm_tofu.frontend.cache import FusedCache
from vllm_tofu.frontend.vouchers import Vouchers
from vllm_tofu.integration import engine_core as hooks
from vllm_tofu.integration.carrier import ROWS, carry, field
from vllm_tofu.integration.utility import Call, pack, unpack
from vllm_tofu.messages import Failure, Job, Piece, Result, Status, StepReport, Ticket
from vllm_tofu.models.item import Item
from vllm_tofu.rows import Encoded
from vllm_tofu.rule import Budget, Rule, Threshold
from vllm_tofu.worker import stages

STEP, LONGEST = 100, 1000
RULE = Rule("fixed", Threshold(0.99))


class Core:
    def __init__(self):
        self.batches, self.paused, self.running, self.error = [], False, True, None
        self.batch_queue = None
        self.stages = stages.Stages(self, None, torch.device("cpu"), STEP, reduces=True)
        scheduler = SimpleNamespace(max_num_batched_tokens=STEP, policy="priority")
        self.vllm_config = SimpleNamespace(shutdown_timeout=0, scheduler_config=scheduler)
        self.model_executor = SimpleNamespace(is_sleeping=False, collective_rpc=self.rpc)
        self.state = hooks.CoreState(self, Status(None, None, LONGEST))
        hooks.CORE.set(self, self.state)

    def is_scheduler_paused(self):
        return self.paused

    def is_sleeping(self):
        return self.paused or self.model_executor.is_sleeping

    def is_running(self):
        return self.running

    def rpc(self, _, timeout, args, non_block=False):
        assert timeout == envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        assert non_block == hasattr(self.model_executor, "response_mqs")
        if not non_block:
            return [self.stages.step(*args)]
        return SimpleNamespace(done=lambda: False, result=lambda: [self.stages.step(*args)])

    def encode(self, pieces):
        self.batches.append([piece.item.tokens for piece in pieces])
        if self.error:
            raise self.error
        return [Encoded(piece.item["pixel_values"]) for piece in pieces]

    def submit(self, *sizes, name=None, **options):
        """One request with one job."""
        ticket = Ticket(name or str(sizes), **options)
        return [self.state(pack(Call(submit=(ticket, piece)))) for piece in pieces(*sizes)]

    def release(self, name):
        self.state(pack(Call(release=name)))

    def steps(self, count=None):
        for _ in range(count or 10_000):
            if count or hooks.has_work(lambda _: False, self):
                hooks.step(Mock(), self)
            else:
                break


def pieces(*sizes, rule=RULE):
    job, generator = Job(str((sizes, rule)), rule, sizes), torch.Generator().manual_seed(0)
    rows = [field(torch.randn(size, 16, generator=generator)) for size in sizes]
    data = [MultiModalKwargsItem({"pixel_values": part}) for part in rows]
    return [Piece(job, n, Item("image", data[n], size)) for n, size in enumerate(sizes)]


def results(replies):
    return [unpack(Result, reply.result(timeout=0)) for reply in replies]


@pytest.fixture
def core(monkeypatch):
    monkeypatch.setattr(stages, "SHORTEST_SLICE", 60)  # A slow machine takes no more steps.
    return Core()


def serve_all(core, names):
    for _ in range(1000):
        core.steps(1)
        for name, replies in list(names.items()):
            if all(reply.done() for reply in replies):
                core.release(name)
                del names[name]
    assert not names


def test_a_step_is_bounded_and_no_pixels_go_twice(core):
    sizes = {"a": (40,), "b": (50,), "c": (30, 60, 70, 20), "d": (150,)}
    serve_all(core, {name: core.submit(*each, name=name) for name, each in sizes.items()})
    assert core.batches == [[40, 50], [30, 60], [70, 20], [150]]


def test_small_requests_get_every_other_step_beside_a_large_one(core):
    requests = {"large": core.submit(*[100] * 4, name="large")}
    requests |= {str(size): core.submit(size, name=str(size)) for size in (90, 80, 70)}
    serve_all(core, requests)
    assert core.batches == [[100], [70], [100], [80], [100], [90], [100]]


def test_a_shared_job_has_the_priority_of_its_most_urgent_request(core):
    core.submit(70)
    core.submit(80, name="patient", priority=5)
    core.submit(80, name="urgent", priority=-1)
    core.steps(1)
    assert core.batches == [[80]]


def test_a_long_scan_is_spread_over_steps_and_lets_others_pass(core, monkeypatch):
    monkeypatch.setattr(stages, "SHORTEST_SLICE", 0)
    monkeypatch.setattr(stages.time, "perf_counter", lambda: 1.0)  # No slice has any time.
    long = core.submit(*[100] * 10)
    core.steps(12)
    short = core.submit(10)
    core.steps(3)
    assert short[0].done() and not any(reply.done() for reply in long)
    core.steps()
    assert [len(result.image.groups) for result in results(long)] == [100] * 10


def test_the_device_holds_no_more_than_its_workspace(core):
    """Two of these would not fit, and the one with fewer tokens left would otherwise begin."""
    serve_all(core, {str(n): core.submit(*[100 - n] * (8 - n), name=str(n)) for n in range(2)})
    assert core.batches == [[100]] * 8 + [[99]] * 7


def test_encoding_waits_for_the_scheduler_but_not_for_less_urgent_prompts(core):
    behind = SimpleNamespace(
        priority=0, arrival_time=0, num_computed_tokens=0, is_finished=lambda: False
    )
    core.state.note_arrival(behind, STEP)
    core.submit(60)
    core.submit(70, priority=-1)
    core.steps()
    assert core.batches == [[70]]
    behind.num_computed_tokens = 1
    core.steps()
    assert core.batches == [[70], [60]]


def test_prompts_that_came_later_do_not_hold_a_request_back(core):
    core.submit(60)
    later = SimpleNamespace(priority=0, arrival_time=2**40, num_computed_tokens=0, is_finished=bool)
    core.state.note_arrival(later, 9 * STEP)
    core.steps()
    assert core.batches == [[60]]


def test_rows_on_their_way_to_the_scheduler_count(core):
    core.submit(100)
    core.submit(60)
    core.steps()
    assert core.batches == [[100]]


@pytest.mark.parametrize("seed", range(10))
def test_whatever_happens_every_piece_is_answered_and_nothing_is_left(core, seed):
    chance, open_requests, uploads = random.Random(seed), {}, []
    shapes = [(5,), (60,), (150,), (40, 40), (100, 90, 80), (100,) * 9]
    rules = [RULE, Rule("budget", Budget(1))]
    for number in range(300):
        match chance.choice(["new", "upload", "upload", "step", "step", "leave", "reset"]):
            case "new":
                ticket = Ticket(str(number), chance.randint(0, 2))
                job = pieces(*chance.choice(shapes), rule=chance.choice(rules))
                uploads += [(ticket, piece) for piece in job]
                open_requests[ticket.name] = []
            case "upload" if uploads:
                upload = uploads.pop(chance.randrange(min(len(uploads), 4)))
                open_requests[upload[0].name].append(core.state(pack(Call(submit=upload))))
            case "leave" if open_requests:
                del open_requests[name := chance.choice(list(open_requests))]
                uploads = [upload for upload in uploads if upload[0].name != name]
                core.release(name)
            case "reset":
                core.state.reset()
            case "step":
                core.steps(1)
    for upload in uploads:
        open_requests[upload[0].name].append(core.state(pack(Call(submit=upload))))
    serve_all(core, open_requests)
    queue = core.state.queue
    assert not (len(queue) or queue._jobs or queue._on_device or core.stages._jobs)


@pytest.mark.parametrize("error", [torch.AcceleratorError("sticky"), torch.distributed.DistError()])
def test_a_broken_device_ends_the_engine(core, error):
    core.submit(10)
    core.error = error
    with pytest.raises(type(error)):
        core.steps(1)


def test_a_rank_that_fails_alone_ends_the_engine(core):
    core.submit(10)
    replies = [StepReport(), StepReport(failure=Failure("mine")), None]
    core.model_executor.collective_rpc = Mock(return_value=replies)
    with pytest.raises(RuntimeError, match="only some ranks failed"):
        core.steps(1)


def test_nothing_is_encoded_in_sleep(core):
    (reply,), core.model_executor.is_sleeping = core.submit(10), True
    core.steps(1)
    assert not (reply.done() or hooks.has_work(lambda _: False, core))
    core.model_executor.is_sleeping = False
    core.steps()
    assert reply.done()


def test_an_offline_caller_is_served_in_a_pause_and_told_of_sleep(core):
    core.paused, served = True, core.submit(20)
    offline = core.submit(10, blocking=True)
    core.steps()
    assert offline[0].done() and not served[0].done()
    core.model_executor.is_sleeping = True
    assert "asleep" in results(core.submit(30, blocking=True))[0].failure.message


@pytest.mark.parametrize(("batch_queue", "encoded_first"), [(None, True), ([], False)])
def test_async_scheduling_sends_its_step_before_ours_is_back(core, batch_queue, encoded_first):
    core.model_executor.response_mqs = [SimpleNamespace(_spin_condition=None)]
    (reply,), core.batch_queue, seen = core.submit(10), batch_queue, []
    hooks.step(lambda _: seen.append(reply.done()), core)
    assert seen == [encoded_first] and reply.done()


def test_a_half_sent_step_of_async_scheduling_is_finished_first(core):
    (reply,), core.deferred_step = core.submit(10), object()
    step = Mock()
    hooks.step(step, core)
    assert step.called and not reply.done()
    core.deferred_step = None
    core.steps()
    assert reply.done()


@pytest.mark.parametrize(("grace", "status"), [(0, 503), (30, None)])
def test_shutdown_fails_or_drains_the_queue_as_vllm_does_its_own(core, grace, status):
    replies, core.running = core.submit(10, name="early"), False
    core.vllm_config.shutdown_timeout = grace
    assert hooks.has_work(lambda _: False, core)
    core.steps(3)
    assert getattr(results(replies)[0].failure, "status", None) == status
    assert results(core.submit(20))[0].failure.status == 503
    assert hooks.has_work(lambda _: False, core)
    core.release("early")
    assert not hooks.has_work(lambda _: False, core)


def test_a_weight_update_outdates_all_rows(core):
    cache, watcher = FusedCache(10**6), core.state(pack(Call(known=core.state.status)))
    early, late = core.submit(10), core.submit(80, 90)
    core.steps(1)
    hooks.collective_rpc(Mock(), core, "get_model_inspection")
    assert not watcher.done()
    hooks.collective_rpc(Mock(), core, "update_weights")
    cache.advance(unpack(Status, watcher.result(0)).epoch)
    (result,) = results(early)
    cache.put("early", [result.image], result.epoch)
    assert cache.get("early") is None
    core.steps()
    assert core.batches == [[10, 80], [80], [90]]
    assert [result.epoch for result in results(late)] == [1, 1]


def test_rows_wait_in_the_core_until_their_voucher_is_given_up(core):
    (piece,), cloakroom = pieces(40), core.state.cloakroom
    kept, abandoned = (core.state(pack(Call((Ticket(str(n)), piece), voucher=n))) for n in (1, 2))
    core.state(pack(Call(give_up=[2])))
    core.steps()
    image = results([kept, abandoned])[0].image
    assert (image.rows.shape, image.held_bytes, len(cloakroom)) == ((40, 0), 40 * 16 * 4, 1)

    image.voucher = torch.tensor(1)
    request = SimpleNamespace(mm_features=[SimpleNamespace(data=carry(image, {}))])
    hooks.redeem(Mock(), core, request)
    core.state(pack(Call(give_up=[1])))
    assert torch.equal(request.mm_features[0].data[ROWS].data, piece.item.pixels)
    with pytest.raises(TofuError, match="does not hold"):
        cloakroom.rows(1)


def test_a_voucher_is_given_up_when_its_last_user_lets_go():
    async def given_up():
        batches = []
        vouchers = Vouchers(batches.append)
        held, dropped = vouchers.issue(), [vouchers.issue(), vouchers.issue()]
        numbers = set(map(int, dropped))
        del dropped
        await asyncio.sleep(0.01)
        assert list(map(set, batches)) == [numbers]
        assert int(held) not in numbers

    asyncio.run(given_up())

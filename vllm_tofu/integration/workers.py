"""What the core has each worker do, from before the model is loaded to each step."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from vllm_tofu.integration import patches, positions
from vllm_tofu.integration.specimens import Specimens
from vllm_tofu.integration.state import State
from vllm_tofu.integration.survey import Survey
from vllm_tofu.integration.tower import VllmTower
from vllm_tofu.kernels.kernel import self_check
from vllm_tofu.messages import Step, StepReport
from vllm_tofu.methods.importance import Importance
from vllm_tofu.models import adapter_for
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.generic import Generic, Traits
from vllm_tofu.profiles.fingerprint import fingerprint, sample_tensor
from vllm_tofu.profiles.format import Profile
from vllm_tofu.worker.encode import Encoder
from vllm_tofu.worker.stages import Stages
from vllm_tofu.worker.store import TensorStore
from vllm_tofu.worker.workspace import HOST_LIMIT, Workspace

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase as Worker

    from vllm_tofu.integration.reading import Reader

logger = logging.getLogger("vllm.tofu")
Weights = Iterable[tuple[str, Tensor]]


@dataclass
class WorkerState:
    adapter: Adapter
    weight_samples: list[bytes] = field(default_factory=list)
    while_loading: ExitStack = field(default_factory=ExitStack)
    stages: Stages | None = None
    """On the ranks that have the encoder."""
    workspace: Tensor | None = None
    reader: "Reader | None" = None


WORKER = State(WorkerState)


def step_tokens(vllm_config: "VllmConfig") -> int:
    return vllm_config.scheduler_config.max_num_batched_tokens


def before_loading(worker: "Worker") -> None:
    WORKER.set(worker, state := WorkerState(adapter_for(worker.vllm_config.model_config)))
    model_class = get_model_cls(worker.vllm_config.model_config)
    if positions.is_borrowed(worker.vllm_config.model_config):
        positions.lend_mrope(model_class)
    original = model_class.load_weights

    def sampled(weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            state.weight_samples.append(sample_tensor(tensor))
            yield name, tensor

    # Weights that stream from object storage are never on disk, so they are sampled as they pass.
    @wraps(original)
    def load_weights(model: nn.Module, weights: Weights) -> object:
        return original(model, sampled(weights))

    model_class.load_weights = load_weights
    state.while_loading.callback(setattr, model_class, "load_weights", original)


def loaded_weights(worker: "Worker") -> str | None:
    state = WORKER.of(worker)
    state.while_loading.close()
    return fingerprint(state.weight_samples)


def survey(worker: "Worker") -> Traits | None:
    adapter = WORKER.of(worker).adapter
    if not (isinstance(adapter, Generic) and get_pp_group().is_first_rank):
        return None
    processor = MULTIMODAL_REGISTRY.create_processor(worker.vllm_config.model_config)
    return Survey(_tower(worker), adapter, Specimens(processor)).run()


def _tower(worker: "Worker") -> VllmTower:
    device, adapter = torch.device(worker.device), WORKER.of(worker).adapter
    compiled = worker.vllm_config.compilation_config.compile_mm_encoder
    return VllmTower(worker.get_model(), device, adapter, compiled=compiled)


def start(worker: "Worker", profile: Profile | None, max_series_tokens: int | None) -> int:
    """Returns the tokens of the longest series that this worker has room for."""
    state, config, model = WORKER.of(worker), worker.vllm_config, worker.get_model()
    patches.apply_to(model, patches.MODEL_PATCHES)
    if positions.is_borrowed(config.model_config):
        count = positions.position_count(config.model_config)
        patches.apply_to(model, patches.BORROWED_MROPE_PATCHES, count)

    # The encoder is sharded over the first stage's ranks, and one of them can reduce for all.
    if get_pp_group().is_first_rank:
        device, adapter = torch.device(worker.device), state.adapter
        use(worker, profile)
        if reduces := get_tp_group().is_first_rank:
            self_check(device, config.model_config.dtype)
        if reduces and device.type != "cpu":
            workspace = workspace_of(config, adapter, weighted=profile is not None)
            max_series_tokens = max_series_tokens or workspace.longest_series(
                torch.accelerator.get_memory_info(device)[1], _largest_item(config)
            )
            size = workspace.bytes_for(max_series_tokens)
            logger.info("tofu: %.2f GiB of the device are set aside for fusion", size / 2**30)
            state.workspace = torch.empty(size, dtype=torch.uint8, device=device)
    return max_series_tokens or HOST_LIMIT


def use(worker: "Worker", profile: Profile | None, store: TensorStore | None = None) -> None:
    """`calibrate` calls this again, between requests, for each profile that it tries."""
    if get_pp_group().is_first_rank:
        state, tower = WORKER.of(worker), _tower(worker)
        state.stages = Stages(
            Encoder(tower, state.adapter, profile.skipping if profile else None, store),
            Importance(profile.method, tower.device) if profile else None,
            tower.device,
            step_tokens(worker.vllm_config),
            reduces=get_tp_group().is_first_rank,
        )


def workspace_of(vllm_config: "VllmConfig", adapter: Adapter, *, weighted: bool) -> Workspace:
    size = vllm_config.model_config.dtype.itemsize
    columns = adapter.compared_columns or adapter.row_width
    key_bytes = columns * (4 if weighted else size)
    return Workspace(adapter.row_width * size, key_bytes, columns * 4, step_tokens(vllm_config))


def _largest_item(vllm_config: "VllmConfig") -> int:
    return MultiModalBudget(vllm_config, MULTIMODAL_REGISTRY, enable_cache=False).encoder_cache_size


def free_workspace(worker: "Worker") -> None:
    """vLLM has counted it as taken, and leaves that much out of the KV cache."""
    WORKER.of(worker).workspace = None


def step(worker: "Worker", work: Step) -> StepReport | None:
    stages = WORKER.of(worker).stages
    return stages.step(work) if stages else None

"""The attributes of vLLM's classes that the plugin uses, beyond the methods that it patches.

A test looks each up in every supported release, and fails if one that is used is not here.
"""

_ENGINE = "vllm.v1.engine"
_CONFIG = "vllm.config"
_OPENAI = "vllm.entrypoints.openai"
_LAYERS = "vllm.model_executor.layers.attention"
_BLOCKS = "attn_backend cu_seqlens prepare_encoder_metadata rotary_pos_emb_cos rotary_pos_emb_sin"

# "module:class", or a module alone: its names
NAMES = {
    # Flags and configuration.
    "vllm.engine.arg_utils:EngineArgs": "additional_config served_model_name disable_log_stats",
    "vllm.envs": "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS VLLM_USE_RUST_FRONTEND",
    "vllm.platforms.interface:Platform": "device_type",
    f"{_CONFIG}.vllm:VllmConfig": (
        "additional_config cache_config compilation_config ec_transfer_config kv_transfer_config "
        "lora_config model_config parallel_config scheduler_config shutdown_timeout "
        "speculative_config"
    ),
    f"{_CONFIG}.model:ModelConfig": (
        "architecture dtype get_hidden_size is_encoder_decoder "
        "hf_config hf_text_config max_model_len multimodal_config "
        "quantization revision runner_type served_model_name supports_multimodal_inputs "
        "logprobs_mode max_logprobs uses_mrope using_transformers_backend"
    ),
    f"{_CONFIG}.multimodal:MultiModalConfig": (
        "mm_encoder_only mm_encoder_tp_mode mm_hasher_algorithm mm_processor_cache_gb "
        "mm_processor_cache_type mm_processor_kwargs mm_tensor_ipc video_pruning_rate"
    ),
    f"{_CONFIG}.compilation:CompilationConfig": "compile_mm_encoder cudagraph_mm_encoder",
    f"{_CONFIG}.lora:LoRAConfig": "enable_tower_connector_lora",
    f"{_CONFIG}.parallel:ParallelConfig": (
        "decode_context_parallel_size distributed_executor_backend enable_elastic_ep "
        "enable_ep_weight_filter"
    ),
    f"{_CONFIG}.scheduler:SchedulerConfig": (
        "disable_hybrid_kv_cache_manager max_num_batched_tokens max_num_seqs policy"
    ),
    f"{_CONFIG}.speculative:SpeculativeConfig": "num_speculative_tokens",
    # Borrowed M-RoPE: the key that declares it, and the interface that a runner asks for.
    "vllm.transformers_utils.config": "mrope_section",
    "vllm.model_executor.models.interfaces:SupportsMRoPE": (
        "supports_mrope get_mrope_input_positions"
    ),
    # The front end.
    "vllm.entrypoints.llm:LLM": "llm_engine renderer from_engine_args collective_rpc get_tokenizer",
    "vllm.entrypoints.common.offline:OfflineInferenceMixin": (
        "_preprocess_chat_one _resolve_mm_lora"
    ),
    "vllm.entrypoints.generate.base.serving:GenerateBaseServing": "_get_priority engine_client",
    f"{_OPENAI}.chat_completion.serving:OpenAIServingChat": "default_sampling_params",
    f"{_OPENAI}.chat_completion.protocol:ChatCompletionRequest": (
        "kv_transfer_params max_completion_tokens max_tokens min_tokens n to_sampling_params "
        "cache_salt use_beam_search vllm_xargs"
    ),
    f"{_OPENAI}.responses.serving:OpenAIServingResponses": "default_sampling_params",
    f"{_OPENAI}.responses.protocol:ResponsesRequest": (
        "cache_salt kv_transfer_params max_output_tokens to_sampling_params vllm_xargs"
    ),
    f"{_OPENAI}.models.serving:OpenAIServingModels": "lora_requests",
    "vllm.entrypoints.serve.engine.serving:BaseServing": "models",
    "vllm.exceptions:GracefulHTTPError": "http_status",
    "vllm.lora.request:LoRARequest": "lora_name",
    "vllm.outputs:RequestOutput": "finished metrics outputs request_id",
    "vllm.outputs:CompletionOutput": "finish_reason logprobs token_ids",
    "vllm.logprobs:Logprob": "logprob",
    "vllm.sampling_params:RequestOutputKind": "FINAL_ONLY",
    "vllm.v1.metrics.stats:RequestStateStats": (
        "arrival_time first_token_latency num_generation_tokens"
    ),
    "vllm.sampling_params:SamplingParams": "extra_args max_tokens min_tokens",
    "vllm.renderers.base:BaseRenderer": "default_cmpl_tok_params get_mm_processor render_cmpl",
    "vllm.renderers.params:TokenizeParams": "with_kwargs",
    f"{_ENGINE}:EngineCoreRequest": "mm_features prompt_embeds prompt_token_ids sampling_params",
    f"{_ENGINE}:EngineCoreRequestType": "UTILITY",
    f"{_ENGINE}.async_llm:AsyncLLM": (
        "engine_core errored input_processor output_handler output_processor"
    ),
    f"{_ENGINE}.llm_engine:LLMEngine": (
        "engine_core has_unfinished_requests input_processor renderer"
    ),
    f"{_ENGINE}.input_processor:InputProcessor": "_validate_params mm_encoder_cache_size renderer",
    f"{_ENGINE}.output_processor:OutputProcessor": (
        "_update_admission_stats external_req_ids request_states"
    ),
    f"{_ENGINE}.output_processor:RequestState": "is_prefilling prompt_len",
    # Media.
    "vllm.multimodal.cache.base:BaseMultiModalCache": "get_and_update_item",
    "vllm.multimodal.encoder_budget:MultiModalBudget": "encoder_cache_size",
    "vllm.multimodal.hasher:MultiModalHasher": "hash_kwargs",
    "vllm.multimodal.inputs": "get_data get_num_embeds is_embed keep_on_cpu mm_position offset",
    "vllm.multimodal.media.base:MediaWithBytes": "io_config media",
    "vllm.multimodal.parse": "get_all_items_for_hash get_image_size",
    "vllm.multimodal.processing.context": (
        "allowed_mm_limits ctx get_hf_processor get_merged_mm_kwargs parse_mm_data"
    ),
    "vllm.multimodal.processing.processor": "dummy_inputs get_dummy_inputs",
    "vllm.multimodal.processing.dummy_inputs": "get_dummy_text",
    "vllm.multimodal.registry:MultiModalRegistry": "create_processor",
    # The utility call.
    f"{_ENGINE}.core_client:InprocClient": "engine_core shutdown",
    f"{_ENGINE}.core_client:MPClient": "core_engines ensure_alive resources utility_results",
    f"{_ENGINE}.core_client:SyncMPClient": "_send_input",
    f"{_ENGINE}.core_client:AsyncMPClient": "_call_utility_async _ensure_output_queue_task",
    f"{_ENGINE}.core_client:BackgroundResources": "output_queue_task",
    # The core and the workers.
    f"{_ENGINE}.core:EngineCore": (
        "batch_queue is_scheduler_paused is_sleeping model_executor vllm_config"
    ),
    f"{_ENGINE}.core:EngineCoreProc": "is_running",
    "vllm.v1.request:Request": (
        "arrival_time is_finished mm_features num_computed_tokens priority"
    ),
    "vllm.v1.executor.abstract:Executor": "collective_rpc is_sleeping",
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor": "response_mqs",
    "vllm.distributed.device_communicators.shm_broadcast": "_spin_condition last_read",
    "vllm.v1.kv_cache_interface": "block_size unpadded_page_size_bytes",
    "vllm.v1.core.single_type_kv_cache_manager": "attention_chunk_size sliding_window",
    "vllm.v1.worker.worker_base:WorkerBase": "device get_model",
    "vllm.distributed.parallel_state:GroupCoordinator": "is_first_rank is_last_rank",
    "vllm.model_executor.models.llava:LlavaForConditionalGeneration": (
        "compute_logits embed_multimodal load_weights"
    ),
    "vllm.model_executor.models.clip:CLIPAttention": "attn tp_size",
    "vllm.v1.attention.backends.registry:AttentionBackendEnum": "FLASHINFER",
    "vllm.model_executor.models.qwen2_vl:Qwen2VisionTransformer": _BLOCKS,
    "vllm.model_executor.models.qwen2_5_vl:Qwen2_5_VisionTransformer": (
        f"{_BLOCKS} cu_window_seqlens reverse_indices window_index"
    ),
    "vllm.model_executor.models.qwen3_vl:Qwen3_VisionTransformer": f"{_BLOCKS} pos_embeds",
    f"{_LAYERS}.attention:Attention": "head_size impl",
    f"{_LAYERS}.mm_encoder_attention:MMEncoderAttention": "head_size num_heads scale",
}
# Those that only some releases have, which `versions.py` deals with, by a release that has them.
NAMES_IN = {
    "0.32.0": {
        f"{_CONFIG}.vllm:VllmConfig": "use_v2_model_runner",
        f"{_CONFIG}.speculative:SpeculativeConfig": "uses_draft_kv_cache",
        "vllm.v1.executor.abstract:Executor": "get_kv_cache_specs",
    },
    "0.36.0": {
        f"{_ENGINE}.core:EngineCore": "deferred_step",
        "vllm.v1.executor.abstract:Executor": "get_kv_cache_layer_configs",
        "vllm.v1.kv_cache_interface": "manager_config params spec",
        "vllm.models.deepseek_v4.common.vl_model": "mm_prefix_span_leading_pad_modulus",
    },
}

"""The flags of SGLang 1.0.1, and some older ones, that Lockstep has no setting for."""

from collections.abc import Mapping, Sequence

# These are accepted and ignored. Each picks or tunes one of SGLang's kernels, pools or queues, or
# turns on what Lockstep always does.
IGNORED_SWITCHES = """
    abort-on-priority-when-disabled enable-draft-weights-cpu-backup
    disable-aiter-allreduce-fusion-in-decode disable-aiter-allreduce-fusion-in-prefill
    disable-attn-tp-gather disable-chunked-prefix-cache disable-cuda-graph-padding
    disable-fast-image-processor disable-flashinfer-autotune
    disable-flashinfer-cutlass-moe-fp4-allgather disable-hybrid-swa-memory disable-multimodal
    disable-outlines-disk-cache disable-overlap-schedule disable-shared-experts-fusion
    disable-tokenizer-batch-decode enable-aiter-allreduce-fusion enable-amd-monokernel
    enable-attn-tp-input-scattered enable-cache-report enable-cudagraph-gc
    enable-dp-attention-local-control-broadcast enable-dp-lm-head enable-dsa-fused-indexer
    enable-dynamic-batch-tokenizer enable-flashinfer-allreduce-fusion
    enable-flashmla-prefill-token-packing enable-fused-moe-sum-all-reduce enable-fused-qk-norm-rope
    enable-http-worker-reuseport enable-layernorm-sp enable-lean-attention enable-linear-replayssm
    enable-linear-replayssm-spec enable-megamoe-for-layernorm-sp enable-metrics
    enable-metrics-for-all-schedulers enable-mixed-chunk enable-mscclpp enable-nccl-nvls
    enable-nvidia-megakernel enable-p2p-check enable-page-major-kv-layout enable-prefill-delayer
    enable-rocm-allreduce-fusion enable-scattered-sconv enable-single-batch-overlap enable-symm-mem
    enable-tokenizer-batch-encode enable-torch-compile enable-torch-symm-mem
    enable-tp-lm-head-all-to-all enable-two-batch-overlap enable-unified-memory enable-waterfill
    enforce-disable-flashinfer-allreduce-fusion enforce-shared-experts-fusion
    flashinfer-mla-disable-ragged language-model-only mm-enable-dp-encoder pre-warm-nccl
    show-time-cost skip-server-warmup sleep-on-idle
    speculative-dspark-align-verify-tokens-to-graph-tier speculative-use-block-verification
    speculative-use-rejection-sampling triton-attention-reduce-in-fp32 weight-loader-disable-mmap
    weight-loader-drop-cache-after-load weight-loader-prefetch-checkpoints
"""
# SGLang also takes each of these after `--no-`. That form asks for nothing, and is ignored too.
NEGATABLE = """
    allow-local-media-files allow-private-media-hosts dcp-replicate-q-proj dllm-fdfo
    enable-decoder-swa-bounded-replay enable-dsa-fused-indexer enable-flashmla-prefill-token-packing
    enable-fused-qk-norm-rope enable-megamoe-for-layernorm-sp enable-tf32-matmul
    enable-tp-lm-head-all-to-all experts-shared-outer-loras lora-strict-loading mm-enable-dp-encoder
    ple-offload-embedding speculative-enable-w4a4-mxfp4-megamoe
"""
IGNORED_WITH_A_VALUE = """
    batch-notify-size bf16-gemm-backend boundary-reduction c128-page-size context-bucket
    cuda-graph-config cuda-graph-max-seq-len-prefill cuda-graph-prefill-max-context
    decode-attention-backend decode-log-interval deepep-config deepep-dispatcher-output-dtype
    deepep-mode deepep-v2-mode detokenizer-worker-num dsa-decode-backend
    dsa-paged-mqa-logits-backend dsa-prefill-backend dsa-topk-backend dsa-triton-union
    dsv4-attn-backend dsv4-prefill-backend dynamic-batch-tokenizer-batch-size
    dynamic-batch-tokenizer-batch-timeout flashinfer-a2a-dispatch-type
    flashinfer-allreduce-fusion-backend flashinfer-mxfp4-moe-precision fp4-gemm-backend
    fp8-gemm-backend fuseep-mode gc-freeze-on-idle-secs gc-warning-threshold-secs grammar-backend
    hicache-io-backend hicache-mem-layout
    hybrid-cache-checkpoints-level image-processor-backend layernorm-sp-min-tokens
    linear-attn-backend linear-attn-decode-backend linear-attn-prefill-backend
    linear-attn-verify-backend linear-replayssm-cache-len load-balance-method
    load-snapshot-publish-interval log-level-http mamba-backend mamba-full-memory-ratio
    mamba-max-states-per-path mamba-radix-cache-strategy mamba-scheduler-strategy mamba-ssm-dtype
    mamba-track-interval max-mamba-cache-size max-prefill-tokens min-free-slots-delay
    mm-attention-backend mm-feature-transport mm-io-worker-num mm-processor-worker-num
    model-loader-extra-config moe-a2a-backend moe-ascend-ops-config moe-runner-backend
    monokernel-backend nccl-port nsa-decode-backend nsa-prefill-backend num-continuous-decode-steps
    prefill-attention-backend prefill-decode-interval prefill-decode-interval-min-bs
    prefill-delayer-fill-ratio prefill-delayer-kv-high-watermark prefill-delayer-max-delay-ms
    prefill-delayer-mode prefill-delayer-queue-min-ratio prefill-delayer-stall-ticks
    prefill-delayer-token-usage-low-watermark prefill-delayer-ttft-ticks prefill-max-requests
    sampling-backend scheduler-recv-interval soft-watchdog-timeout speculative-adaptive-config
    speculative-attention-mode speculative-draft-attention-backend speculative-dsa-topk-backend
    speculative-dspark-confidence-sts-path speculative-dspark-sps-table-path
    speculative-moe-a2a-backend speculative-moe-runner-backend startup-weight-load-mode
    swa-full-tokens-ratio swa-prefix-tails tbo-token-distribution-threshold tokenizer-backend
    torch-compile-max-bs triton-attention-num-kv-splits triton-attention-split-tile-size warmups
    weight-loader-prefetch-num-threads
"""
IGNORED_WITH_A_LIST = """
    flashinfer-autotune-skip-ops gc-threshold numa-node prefill-delayer-forward-passes-buckets
    prefill-delayer-wait-seconds-buckets schedule-conservativeness stream-interval
    tokenizer-worker-num uvicorn-access-log-exclude-prefixes
"""

# These are accepted only with the listed values, which ask for nothing.
IDLE_VALUES: Mapping[str, Sequence[str]] = {
    "attention-context-parallel-size": ("1",),
    "attn-cp-size": ("1",),
    "cpu-offload-gb": ("0",),
    "dcp-size": ("1",),
    "decode-context-parallel-size": ("1",),
    "decoupled-spec-role": ("null",),
    "dwdp-size": ("1",),
    "ep-num-redundant-experts": ("0",),
    "expert-balancedness-report-mode": ("off",),
    "gpu-id-step": ("1",),
    "init-expert-location": ("trivial",),
    "kv-canary": ("none",),
    "lm-head-vp-size": ("1",),
    "model-config-parser": ("auto",),
    "model-impl": ("auto", "sglang"),
    "moe-data-parallel-size": ("1",),
    "moe-dp-size": ("1",),
    "pipeline-parallel-size": ("1",),
    "pp-size": ("1",),
    "prefill-kv-cache-dequant-dtype": ("auto",),
    "qsa-indexer-dtype": ("auto",),
    "radix-eviction-policy": ("lru",),
    "retraction-policy": ("length",),
    "schedule-policy": ("fcfs", "lpm", "dfs-weight"),
    "speculative-accept-threshold-acc": ("1", "1.0"),
    "speculative-accept-threshold-single": ("1", "1.0"),
    "speculative-draft-model-quantization": ("unquant",),
    "tokenizer-mode": ("auto",),
    "weight-cache-mode": ("off",),
}

# These are refused. Each changes answers or capacity, or belongs to a feature that Lockstep lacks.
REFUSED = """
    allow-auto-truncate allow-local-media-files
    allow-private-media-hosts allowed-local-media-paths allowed-media-domains asr-max-buffer-seconds
    asr-max-concurrent-sessions bucket-e2e-request-latency bucket-inter-token-latency
    bucket-time-to-first-token checkpoint-engine-wait-weights-before-ready
    checkpoint-prepare-on-startup completion-template constrained-json-disable-any-whitespace
    constrained-json-max-whitespace-cnt constrained-json-whitespace-pattern cp-kv-layout cp-strategy
    crash-dump-folder cuda-graph-persistence cuda-graph-persistence-config custom-weight-loader
    dcp-comm-backend dcp-replicate-q-proj debug-cuda-graph debug-tensor-dump-input-file
    debug-tensor-dump-layers debug-tensor-dump-output-folder decoupled-spec-bind-endpoint
    decoupled-spec-connect-endpoints decoupled-spec-rank decrypted-config-file
    decrypted-draft-config-file default-chat-template-kwargs default-priority-value
    delete-ckpt-after-loading dense-dwdp-size device-lora-eviction-policy
    disable-normalize-embedding disable-priority-preemption
    disaggregation-decode-allocation-policy disaggregation-decode-enable-offload-kvcache
    disaggregation-decode-enable-radix-cache disaggregation-decode-extra-slots
    disaggregation-decode-first-token-stream disaggregation-decode-host-receive-threshold
    disaggregation-decode-polling-interval disaggregation-decode-radix-cache-prompt-only
    disaggregation-decode-retraction-backup disaggregation-enable-kv-checksum
    disaggregation-ib-device disaggregation-max-top-logprobs-num
    dllm-algorithm dllm-algorithm-config dllm-fdfo download-dir elastic-ep-backend
    elastic-ep-initial-size elastic-ep-join-mode elastic-ep-join-rank-offset
    elastic-ep-retiree-lifecycle elastic-ep-reuse-cuda-graph elastic-ep-scale-timeout
    enable-adaptive-dispatch-to-encoder enable-broadcast-mm-inputs-process enable-cp-decode-attn-tp
    enable-custom-logit-processor enable-decoder-swa-bounded-replay enable-deepseek-v4-fp4-indexer
    enable-dense-mlp-attn-tp enable-dsa-cache-layer-split
    enable-dsa-fp4-indexer enable-dynamic-chunking enable-elastic-expert-backup
    enable-encoder-swa-bounded-replay enable-eplb enable-flashindexer enable-flexkv
    enable-forward-pass-metrics enable-fp32-lm-head enable-fp4-indexer enable-hi-engram
    enable-hicache enable-hisparse enable-http2
    enable-int8-mamba-checkpoint enable-kv-cache-sharding enable-layerwise-nvtx-marker
    enable-linker-mla-dedup enable-lmcache enable-lora enable-lora-overlap-loading
    enable-mamba-cache-stochastic-rounding enable-mfu-metrics enable-mis
    enable-mm-global-cache enable-multi-layer-eagle enable-multimodal enable-paged-experts
    enable-pd-role-switch enable-precise-embedding-interpolation enable-prefill-cp
    enable-prefill-weight-versions enable-prefix-mm-cache enable-profile-cuda-graph
    enable-quant-communications enable-request-time-stats-logging enable-response-store
    enable-return-aux-hidden-states enable-return-hidden-states enable-return-indexer-topk
    enable-session-radix-cache enable-shared-experts-attn-tp
    enable-ssl-refresh enable-streaming-session enable-strict-thinking enable-tf32-matmul
    enable-token-space-processor enable-torch-compile-debug-mode enable-uniboost-gamma-ada
    enable-unified-cache-external-linker enable-w4a4-mxfp4-megamoe enable-watermark
    encoder-bootstrap-port encoder-only encoder-register-urls
    encoder-transfer-backend encoder-urls engine-info-bootstrap-port engram-config
    ep-dispatch-algorithm eplb-algorithm eplb-min-rebalancing-utilization-threshold
    eplb-rebalance-layers-per-chunk eplb-rebalance-num-iterations
    expert-distribution-recorder-buffer-size expert-distribution-recorder-mode
    experts-shared-outer-loras export-metrics-to-file export-metrics-to-file-dir extra-metric-labels
    fastapi-root-path file-storage-path flexkv-config-file forward-hooks
    forward-pass-metrics-ipc-name forward-pass-metrics-worker-id gated-launch-port
    generation-tokens-buckets grpc-mode grpc-port grpc-response-timeout-secs hf-chat-template-name
    hi-engram-config hicache-host-memory-fraction hicache-host-memory-mode hicache-storage-backend
    hicache-storage-backend-extra-config hicache-storage-head-partition hicache-storage-key-scheme
    hicache-storage-layer-partition hicache-storage-prefetch-policy
    hicache-storage-prefetch-retry-max-attempts hicache-storage-prefetch-retry-poll-interval
    hierarchical-sparse-attention-extra-config hisparse-config
    http2-initial-connection-window-size http2-max-concurrent-streams indexer-kv-cache-dtype
    inkling2-loop-num-passes inkling2-loop-share-cache inkling2-tool-call-author-name-mode
    int8-mamba-ckpt-size is-embedding kda-dwdp-size kt-cpuinfer kt-max-deferred-experts-per-token
    kt-method kt-num-gpu-experts kt-threadpool-count kt-weight-path kv-canary-real-data
    kv-canary-sweep-interval kv-events-config language-only limit-mm-data-per-request
    lmcache-config-file load-publish-endpoint log-schedule-decisions lora-backend
    lora-drain-wait-threshold lora-eviction-policy lora-paths lora-strict-loading
    lora-target-modules lora-use-virtual-experts mamba-cache-philox-rounds max-device-loras
    max-ep-size max-host-loras max-loaded-loras max-lora-chunk-size max-lora-rank
    max-loras-per-batch max-running-requests-cap media-url-max-file-size-mb media-url-timeout
    mlx-enable-sampling mm-global-cache-backend mm-preprocess-cache-size-mb mm-process-config
    model-checksum modelexpress-config modelopt-checkpoint-restore-path
    modelopt-checkpoint-save-path modelopt-export-path modelopt-quant mooncake-ib-device
    msprobe-dump-config num-reserved-decode-tokens offload-group-size offload-mode
    offload-num-in-group offload-prefetch-step optimistic-prefill-attempts otlp-service-name
    paged-experts-enable-disk paged-experts-host-memory-gb paged-experts-num-resident
    ple-offload-backend ple-offload-dir ple-offload-embedding pp-async-batch-depth
    pp-max-micro-batch-size preferred-sampling-params prefill-only-disable-kv-cache
    priority-scheduling-preemption-threshold prompt-tokens-buckets quantization-param-path
    quantize-and-serve radix-cache-backend radix-eviction-policy-config
    remote-instance-weight-loader-backend remote-instance-weight-loader-seed-instance-ip
    remote-instance-weight-loader-seed-instance-service-port
    remote-instance-weight-loader-send-weights-group-ports
    remote-instance-weight-loader-start-seed-via-transfer-engine return-aux-hidden-state-layer-ids
    return-hidden-states-mode return-input-ids return-output-ids rl-on-policy-target
    rl-quant-profile sampling-mask-max-tokens shared-experts-dwdp-size shared-experts-tp-size
    shortest-prefill-aging-factor sidecar sidecar-args spec-trace-dir speculative-dfly-block-size
    speculative-domino-candidate-pool-size speculative-draft-kv-cache-dtype
    speculative-draft-load-format speculative-draft-sink-size speculative-draft-window-size
    speculative-dspark-lm-head-dtype speculative-enable-w4a4-mxfp4-megamoe
    speculative-ngram-capacity speculative-ngram-external-corpus-max-tokens
    speculative-ngram-external-corpus-path speculative-ngram-external-sam-budget
    speculative-ngram-match-type speculative-ngram-max-bfs-breadth speculative-ngram-max-trie-depth
    speculative-ngram-min-bfs-breadth speculative-token-map ssl-ca-certs ssl-certfile ssl-keyfile
    ssl-keyfile-password stream-response-default-include-usage strip-thinking-cache
    tokenizer-metrics-allowed-custom-labels tokenizer-metrics-custom-labels-header tool-server
    trace-modules training-free-loop trust-mm-content-hashes trust-request-chat-template
    uniboost-gamma unified-cache-external-linker-backend unified-cache-external-linker-config
    uno-lora-path uocr-doc-split uocr-max-page-tokens watermark-algorithm watermark-config
    weight-cache-socket weight-cache-timeout weight-cache-transport
"""

# What to do instead of a refused flag.
ADVICE = {
    "download-dir": "set $HF_HUB_CACHE",
    "enable-multimodal": "input is text only",
    "gpu-id-step": "list the GPUs in --gpu-ids",
    "ssl-certfile": "end TLS in a proxy",
}

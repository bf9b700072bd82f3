# docs/deployment.md says what to do about each alert.
groups:
  - name: vllm-tofu
    rules:
      - alert: VllmDown
        expr: up{job="vllm"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer on /metrics."

      - alert: TofuNotActive
        expr: up{job="vllm"} == 1 unless on (instance) tofu_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs without --plugin tofu."

      - alert: TofuRequestsFailing
        expr: |
          sum by (instance, model_name, preset) (rate(tofu_requests_total{outcome="failed"}[5m]))
            / sum by (instance, model_name, preset) (rate(tofu_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of image requests fail in encoding or fusion."

      - alert: TofuOverloaded
        expr: |
          sum by (instance, model_name) (rate(tofu_requests_total{outcome="overloaded"}[5m]))
            / sum by (instance, model_name) (rate(tofu_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of image requests find the queue full."

      - alert: TofuQueueSlow
        expr: |
          histogram_quantile(0.95,
            sum by (instance, model_name, le) (rate(tofu_queue_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 2 s for the encoder.

      - alert: TofuRequestsInvalid
        expr: |
          sum by (instance, model_name, preset) (rate(tofu_requests_total{outcome="invalid"}[5m]))
            / sum by (instance, model_name, preset) (rate(tofu_requests_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of image requests are refused as invalid."

      # A setting is the same on every replica, so the rules below pool them, by preset.
      # "off" requests count in every token counter. Without them, the reduced traffic is left.
      - record: preset:tofu_reduced_tokens_in:rate30m
        expr: |
          sum by (model_name, preset) (
            rate(tofu_visual_tokens_in_total[30m]) - rate(tofu_visual_tokens_off_total[30m]))
          and sum by (model_name, preset) (increase(tofu_requests_total{outcome="fused"}[30m])) >= 10

      - record: preset:tofu_reduced_tokens_encoded:rate30m
        expr: |
          sum by (model_name, preset) (
            rate(tofu_visual_tokens_encoded_total[30m]) - rate(tofu_visual_tokens_off_total[30m]))
          and preset:tofu_reduced_tokens_in:rate30m

      - record: preset:tofu_reduced_tokens_out:rate30m
        expr: |
          sum by (model_name, preset) (
            rate(tofu_visual_tokens_out_total[30m]) - rate(tofu_visual_tokens_off_total[30m]))
          and preset:tofu_reduced_tokens_in:rate30m

      # A sound profile may skip nine tenths of an enlarged photo, but by default it keeps at least
      # a fifth of what it encodes. So merging and skipping each have a limit.
      - alert: TofuKeepsTooLittle
        expr: |
          preset:tofu_reduced_tokens_out:rate30m / preset:tofu_reduced_tokens_in:rate30m < 0.05
          or preset:tofu_reduced_tokens_out:rate30m / preset:tofu_reduced_tokens_in:rate30m
            and preset:tofu_reduced_tokens_out:rate30m
              / preset:tofu_reduced_tokens_encoded:rate30m < 0.18
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of reduced requests' visual tokens stay."

      # Thinning saves the encoder's time and no tokens.
      - alert: TofuSavesNothing
        expr: |
          preset:tofu_reduced_tokens_out:rate30m / preset:tofu_reduced_tokens_in:rate30m > 0.98
          unless sum by (model_name, preset) (
              rate(tofu_encoder_work_tokens_total[30m]) - rate(tofu_visual_tokens_off_total[30m]))
            / preset:tofu_reduced_tokens_in:rate30m <= 0.98
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of reduced requests' visual tokens stay."

      # The mean over the shorter window that holds 50 audits: a busy preset is judged soon, and a
      # small canary is still judged.
      - record: preset:tofu_audit_divergence:mean
        expr: |
          sum by (model_name, preset) (increase(tofu_audit_divergence_sum[30m]))
            / (sum by (model_name, preset) (increase(tofu_audit_divergence_count[30m])) >= 50)
          or sum by (model_name, preset) (increase(tofu_audit_divergence_sum[6h]))
            / (sum by (model_name, preset) (increase(tofu_audit_divergence_count[6h])) >= 50)

      # The default tolerance allows one kind of question 0.06.
      - alert: TofuAnswersDrift
        expr: preset:tofu_audit_divergence:mean > 0.08
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Audited answers diverge from stock by {{ $value | printf "%.3f" }} on average.'

      - alert: TofuAuditStarved
        expr: |
          sum by (model_name, preset) (increase(tofu_audit_requests_total{outcome="dropped"}[6h])) >= 50
          unless preset:tofu_audit_divergence:mean
        for: 1h
        labels: {severity: info}
        annotations:
          summary: So many audits are dropped that too few are left to judge the answers.

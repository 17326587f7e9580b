# The chart fills in the namespace, the release and the speed of a slow link.
groups:
  - name: baton
    rules:
      - alert: BatonDown
        expr: absent(baton_router_ready{namespace="$namespace",release="$release"} == 1)
        for: 2m
        labels: {severity: critical, namespace: "$namespace", release: "$release"}
        annotations:
          summary: No router can serve.
          description: Look at the routers' logs and at `clusterctl status`.
      - alert: BatonRequestsFailing
        expr: >
          sum by (namespace, release) (rate(baton_requests_total{namespace="$namespace",release="$release",outcome=~"unavailable|internal_error"}[5m]))
          / sum by (namespace, release) (rate(baton_requests_total{namespace="$namespace",release="$release"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail for a reason that is not the client's.
          description: The routers' logs give the cause, by request id.
      - alert: BatonRefusingRequests
        expr: >
          sum by (namespace, release) (rate(baton_requests_total{namespace="$namespace",release="$release",outcome="rate_limit_exceeded"}[5m]))
          / sum by (namespace, release) (rate(baton_requests_total{namespace="$namespace",release="$release"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests are refused because the queues are full.
          description: Add workers, or raise autoscale.max_workers and workers.maxPods.
      - alert: BatonTargetsMissed
        expr: >
          sum by (namespace, release) (rate(baton_good_requests_total{namespace="$namespace",release="$release"}[5m]))
          / sum by (namespace, release) (rate(baton_requests_total{namespace="$namespace",release="$release",outcome="ok"}[5m]))
          < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Under 90% of replies meet both targets.
          description: Late first tokens call for prefill workers, and long gaps for decode workers.
      - alert: BatonNoController
        expr: max by (namespace, release) (baton_controller_acting{namespace="$namespace",release="$release"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No controller is acting, so lost workers are not replaced.
          description: Check the controller, Redis and Ray's head. Workers stop after 10 minutes without the head.
      - alert: BatonWorkersMissing
        expr: >
          max by (namespace, release) (
            sum without (role) (baton_desired_workers{namespace="$namespace",release="$release"})
            - baton_linked_workers{namespace="$namespace",release="$release"}
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A router reaches fewer workers than are wanted.
          description: "`clusterctl status` says what they wait for. Look for pending pods too."
      - alert: BatonWorkersFailing
        expr: sum by (namespace, release) (rate(baton_failovers_total{namespace="$namespace",release="$release",cause=~"lost|silent|stalled"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying or freezing under requests.
          description: The controller's log says why it replaces each.
      - alert: BatonKvCacheFull
        expr: sum by (namespace, release) (rate(baton_preemptions_total{namespace="$namespace",release="$release"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Streams are being preempted for want of KV blocks.
          description: Add decode workers.
      - alert: BatonLeasesReaped
        expr: sum by (namespace, release) (rate(baton_leases_reaped_total{namespace="$namespace",release="$release"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Leases keep expiring, so prompts are computed twice.
          description: Look for starved decode workers or a lossy network, or raise lease.ttl_s.
      - alert: BatonSlowLink
        expr: baton_kv_link_bytes_per_second{namespace="$namespace",release="$release"} < $slow_link
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker reads KV from a peer too slowly.
          description: "{{ $labels.worker }} reads at {{ $value | humanize }}B/s. `clusterctl doctor` names the likely cause."

groups:
  - name: apiserver-lb
    rules:
      - alert: ApiserverLbNotReady
        expr: apiserver_lb_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no working path to an apiserver. Run lbctl doctor there."
      - alert: ApiserverLbAgentDown
        # An agent is known by its job's name, or else for a day by what it last served.
        expr: >-
          up{job=~".*apiserver-lb.*"} == 0
          or (up == 0 and on (job, instance) max_over_time(apiserver_lb_build_info[1d]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer. Without it, no client there is moved off a failed apiserver."
      - alert: ApiserverLbKubeletUnprotected
        expr: apiserver_lb_kubelet_protected{role="worker"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The kubelet of {{ $labels.instance }} has no failover. lbctl status says why, and what to do."
      - alert: ApiserverLbDrainForgotten
        expr: count by (backend, scope) (apiserver_lb_backend_drained{expires="false"}) > 0
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} has had a {{ $labels.scope }} drain without an end for four hours. lbctl undrain ends it."
      - alert: ApiserverLbLoadUneven
        # An apiserver that is not ready, or that no node prefers, has an even share of zero.
        expr: >-
          sum by (backend) (apiserver_lb_backend_connections) < sum by (backend) (apiserver_lb_backend_even_connections) / 2
          and sum by (backend) (apiserver_lb_backend_even_connections) >= 10
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.backend }} has had under half of its share of the connections for an hour. Run lbctl rebalance --cluster."
      - alert: ApiserverLbSettingsStale
        expr: apiserver_lb_settings_stale == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The settings file of {{ $labels.instance }} is not in force. lbctl status says why."
      - alert: ApiserverLbBackendDown
        # A retired machine stays in the agents' caches for a week, so this ends a day after it was last ready.
        expr: >-
          sum by (backend) (apiserver_lb_backend_state{state=~"dead|refusing|unready"}) > 0
          and sum by (backend) (max_over_time(apiserver_lb_backend_state{state="ready"}[1d])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} is down for {{ $value }} nodes."
      - alert: ApiserverLbOneBackendLeft
        expr: >-
          sum by (instance) (apiserver_lb_backend_state{state="ready"}) == 1
          and count by (instance) (apiserver_lb_backend_state{state="ready"}) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has only one ready apiserver left."
      - alert: ApiserverLbVipShadowed
        expr: sum by (instance, vip) (apiserver_lb_vip_state{state="shadowed"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Another process on {{ $labels.instance }} gets the connections to {{ $labels.vip }}. lbctl doctor names it."
      - alert: ApiserverLbEndpointNotIntercepted
        expr: sum by (instance, endpoint) (apiserver_lb_endpoint_state{state=~"untouched|unattended"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no failover for {{ $labels.endpoint }}. lbctl status says why."
      - alert: ApiserverLbFailingOver
        expr: sum by (instance) (increase(apiserver_lb_failovers_total{reason="dead"}[15m])) > 3
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing apiservers. Look at its network, or raise --dead-after."
      - alert: ApiserverLbDiscoveryStale
        expr: apiserver_lb_sync_age_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not seen the list of apiservers for ten minutes. Check its credentials."
      - alert: ApiserverLbFlowTableFilling
        expr: apiserver_lb_flows / apiserver_lb_flows_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The flow table of {{ $labels.instance }} is nearly full. lbctl flows shows who holds it."
      - alert: ApiserverLbFloatingVipHolders
        expr: sum by (vip) (apiserver_lb_floating_vip_held) != 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vip }} has {{ $value }} holders."
      - alert: ApiserverLbFloatingVipUnannounced
        expr: sum by (vip) (apiserver_lb_floating_vip_route{state="announced"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No node announces {{ $labels.vip }} as one that can serve it."
      - alert: ApiserverLbBgpSessionDown
        expr: apiserver_lb_bgp_session_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no BGP session with {{ $labels.peer }}. lbctl status names the likely cause."

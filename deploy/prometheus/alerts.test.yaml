# Each alert is quiet at first, and fires once its cause has lasted.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_ready{instance="n"}', values: 1 0x20}
    alert_rule_test:
      - {alertname: ApiserverLbNotReady, eval_time: 2m}
      - alertname: ApiserverLbNotReady
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: "n", severity: critical}
            exp_annotations: {summary: "n has no working path to an apiserver. Run lbctl doctor there."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_backend_state{instance="n",backend="b",state="refusing"}', values: 0 1x20}
      - {series: 'apiserver_lb_backend_state{instance="n",backend="b",state="ready"}', values: 1 0x20}
      - {series: 'apiserver_lb_backend_state{instance="n",backend="retired",state="dead"}', values: 1x21}
      - {series: 'apiserver_lb_backend_state{instance="n",backend="c",state="ready"}', values: 1x21}
    alert_rule_test:
      - {alertname: ApiserverLbBackendDown, eval_time: 2m}
      - alertname: ApiserverLbBackendDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {backend: "b", severity: warning}
            exp_annotations: {summary: "b is down for 1 nodes."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_backend_state{instance="n",backend="b",state="ready"}', values: 1 0x20}
      - {series: 'apiserver_lb_backend_state{instance="n",backend="c",state="ready"}', values: 1x21}
      - {series: 'apiserver_lb_backend_state{instance="small",backend="c",state="ready"}', values: 1x21}
    alert_rule_test:
      - {alertname: ApiserverLbOneBackendLeft, eval_time: 2m}
      - alertname: ApiserverLbOneBackendLeft
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: "n", severity: warning}
            exp_annotations: {summary: "n has only one ready apiserver left."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_vip_state{instance="n",vip="v",state="shadowed"}', values: 0 1x20}
      - {series: 'apiserver_lb_vip_state{instance="cp",vip="v",state="yielded"}', values: 1x21}
    alert_rule_test:
      - {alertname: ApiserverLbVipShadowed, eval_time: 2m}
      - alertname: ApiserverLbVipShadowed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: "n", vip: "v", severity: warning}
            exp_annotations: {summary: "Another process on n gets the connections to v. lbctl doctor names it."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_failovers_total{instance="n",reason="dead"}', values: 0+1x21}
    alert_rule_test:
      - {alertname: ApiserverLbFailingOver, eval_time: 2m}
      - alertname: ApiserverLbFailingOver
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: "n", severity: warning}
            exp_annotations: {summary: "n keeps losing apiservers. Look at its network, or raise --dead-after."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_sync_age_seconds{instance="n"}', values: 300+60x21}
    alert_rule_test:
      - {alertname: ApiserverLbDiscoveryStale, eval_time: 2m}
      - alertname: ApiserverLbDiscoveryStale
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: "n", severity: warning}
            exp_annotations: {summary: "n has not seen the list of apiservers for ten minutes. Check its credentials."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_flows{instance="n"}', values: 10 90x20}
      - {series: 'apiserver_lb_flows_limit{instance="n"}', values: 100x21}
    alert_rule_test:
      - {alertname: ApiserverLbFlowTableFilling, eval_time: 2m}
      - alertname: ApiserverLbFlowTableFilling
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: "n", severity: warning}
            exp_annotations: {summary: "The flow table of n is nearly full. lbctl flows shows who holds it."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_floating_vip_held{instance="a",vip="v"}', values: 1 0x20}
      - {series: 'apiserver_lb_floating_vip_held{instance="b",vip="v"}', values: 0x21}
    alert_rule_test:
      - {alertname: ApiserverLbFloatingVipHolders, eval_time: 2m}
      - alertname: ApiserverLbFloatingVipHolders
        eval_time: 15m
        exp_alerts:
          - exp_labels: {vip: "v", severity: critical}
            exp_annotations: {summary: "v has 0 holders."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_endpoint_state{instance="n",endpoint="e",state="untouched"}', values: 0 1x30}
    alert_rule_test:
      - {alertname: ApiserverLbEndpointNotIntercepted, eval_time: 10m}
      - alertname: ApiserverLbEndpointNotIntercepted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: "n", endpoint: e, severity: warning}
            exp_annotations: {summary: "n has no failover for e. lbctl status says why."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_floating_vip_route{instance="a",vip="v",state="announced"}', values: 1 0x20}
      - {series: 'apiserver_lb_floating_vip_route{instance="a",vip="v",state="withdrawn"}', values: 0 1x20}
      - {series: 'apiserver_lb_floating_vip_route{instance="a",vip="served",state="announced"}', values: 0x21}
      - {series: 'apiserver_lb_floating_vip_route{instance="b",vip="served",state="announced"}', values: 1x21}
    alert_rule_test:
      - {alertname: ApiserverLbFloatingVipUnannounced, eval_time: 2m}
      - alertname: ApiserverLbFloatingVipUnannounced
        eval_time: 15m
        exp_alerts:
          - exp_labels: {vip: "v", severity: critical}
            exp_annotations: {summary: "No node announces v as one that can serve it."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_bgp_session_up{instance="n",peer="p"}', values: 1 0x20}
    alert_rule_test:
      - {alertname: ApiserverLbBgpSessionDown, eval_time: 2m}
      - alertname: ApiserverLbBgpSessionDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: "n", peer: p, severity: warning}
            exp_annotations: {summary: "n has no BGP session with p. lbctl status names the likely cause."}
  - interval: 1m
    input_series:
      - {series: 'up{job="nodes",instance="n"}', values: 1 0x20}
      - {series: 'apiserver_lb_build_info{job="nodes",instance="n",version="1"}', values: 1 stale}
      - {series: 'up{job="nodes",instance="another-program"}', values: 1 0x20}
      - {series: 'up{job="apiserver-lb",instance="never-started"}', values: 0x21}
    alert_rule_test:
      - {alertname: ApiserverLbAgentDown, eval_time: 2m}
      - alertname: ApiserverLbAgentDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodes, instance: "n", severity: critical}
            exp_annotations: {summary: "The agent on n does not answer. Without it, no client there is moved off a failed apiserver."}
          - exp_labels: {job: apiserver-lb, instance: never-started, severity: critical}
            exp_annotations: {summary: "The agent on never-started does not answer. Without it, no client there is moved off a failed apiserver."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_backend_drained{instance="n",backend="b",scope="cluster",expires="false"}', values: 1x300}
      - {series: 'apiserver_lb_backend_drained{instance="n",backend="c",scope="node",expires="true"}', values: 1x300}
      - {series: 'apiserver_lb_settings_stale{instance="n"}', values: 1x300}
    alert_rule_test:
      - {alertname: ApiserverLbDrainForgotten, eval_time: 3h}
      - alertname: ApiserverLbDrainForgotten
        eval_time: 5h
        exp_alerts:
          - exp_labels: {backend: b, scope: cluster, severity: warning}
            exp_annotations: {summary: "b has had a cluster drain without an end for four hours. lbctl undrain ends it."}
      - {alertname: ApiserverLbSettingsStale, eval_time: 2m}
      - alertname: ApiserverLbSettingsStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: "n", severity: warning}
            exp_annotations: {summary: "The settings file of n is not in force. lbctl status says why."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_kubelet_protected{instance="n",role="worker"}', values: 1 0x20}
      - {series: 'apiserver_lb_kubelet_protected{instance="cp",role="control-plane"}', values: 0x21}
    alert_rule_test:
      - {alertname: ApiserverLbKubeletUnprotected, eval_time: 5m}
      - alertname: ApiserverLbKubeletUnprotected
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: "n", role: worker, severity: warning}
            exp_annotations: {summary: "The kubelet of n has no failover. lbctl status says why, and what to do."}
  - interval: 1m
    input_series:
      - {series: 'apiserver_lb_backend_connections{instance="n",backend="idle"}', values: 2x90}
      - {series: 'apiserver_lb_backend_even_connections{instance="n",backend="idle"}', values: 20x90}
      - {series: 'apiserver_lb_backend_connections{instance="n",backend="busy"}', values: 38x90}
      - {series: 'apiserver_lb_backend_even_connections{instance="n",backend="busy"}', values: 20x90}
      - {series: 'apiserver_lb_backend_connections{instance="n",backend="far"}', values: 0x90}
      - {series: 'apiserver_lb_backend_even_connections{instance="n",backend="far"}', values: 0x90}
    alert_rule_test:
      - {alertname: ApiserverLbLoadUneven, eval_time: 30m}
      - alertname: ApiserverLbLoadUneven
        eval_time: 70m
        exp_alerts:
          - exp_labels: {backend: idle, severity: info}
            exp_annotations: {summary: "idle has had under half of its share of the connections for an hour. Run lbctl rebalance --cluster."}

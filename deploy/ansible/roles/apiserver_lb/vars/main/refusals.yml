---
# Why install.yml would not run. Each refusal names its cure.

# These have no counterpart. Each has the values that ask for nothing, beginning with kubespray's default.
apiserver_lb_proxy_only:
  loadbalancer_apiserver_cpu_requests: [25m]
  loadbalancer_apiserver_memory_requests: [32M]
  loadbalancer_apiserver_keepalive_timeout: [5m]
  loadbalancer_apiserver_pod_name: [nginx-proxy, haproxy, apiserver-lb]
apiserver_lb_kube_vip_only:
  kube_vip_bgp_sourceif: []
  kube_vip_cidr: ["32", "128", "32,128", "128,32"]
  kube_vip_cp_detect: ["false"]
  kube_vip_ddns_enabled: ["false"]
  kube_vip_dns_mode: [first]
  kube_vip_enableServicesElection: ["false"]
  kube_vip_enable_node_labeling: ["false"]
  kube_vip_leaseduration: ["5"]
  kube_vip_leasename: [plndr-cp-lock]
  kube_vip_renewdeadline: ["3"]
  kube_vip_retryperiod: ["1"]
  kube_vip_services_enabled: ["false"]
  kube_vip_services_interface: []
  kube_vip_svc_leasename: [plndr-svcs-lock]

apiserver_lb_unmapped: >-
  {%- set replaces = apiserver_lb_floating and not apiserver_lb_has_kube_vip | bool -%}
  {%- set names = [] -%}
  {%- for name, harmless in (apiserver_lb_proxy_only | combine(apiserver_lb_kube_vip_only if replaces else {})).items() -%}
    {%- if lookup('ansible.builtin.vars', name, default='') | string | lower not in ['', 'none'] + harmless | map('lower') | list -%}
      {%- set _ = names.append(name) -%}
    {%- endif -%}
  {%- endfor -%}
  {{ names | reject('in', apiserver_lb_ignored_settings) | list }}

# A default would otherwise stand in for a setting that needs one of kubespray's own variables.
apiserver_lb_unreadable: >-
  {%- set names = [] -%}
  {%- for name in query('ansible.builtin.varnames', '^kube_vip_(address|interface|bgp|local_as)', '^loadbalancer_apiserver(_port)?$')
      if lookup('ansible.builtin.vars', name, default='?') == '?' -%}
    {%- set _ = names.append(name) -%}
  {%- endfor -%}
  {{ names | select('match', '' if apiserver_lb_is_control_plane | bool else 'load') | list }}

apiserver_lb_blocked_ports: >-
  {{ apiserver_lb_ports | select('in', apiserver_lb_node.taken_ports)
     | reject('==', apiserver_lb_backend_port | int if apiserver_lb_is_control_plane | bool else 0) | list }}

apiserver_lb_conflicts:
  - if: "{{ loadbalancer_apiserver_type | default('nginx') != 'apiserver-lb' }}"
    then: "Set loadbalancer_apiserver_type: apiserver-lb, or kubespray will put its own proxy back."
  - if: "{{ not loadbalancer_apiserver_localhost | default(loadbalancer_apiserver is not defined) | bool }}"
    then: "Set loadbalancer_apiserver_localhost: true, or kubespray will not point kubelet at apiserver-lb."
  - if: "{{ apiserver_lb_form not in ['auto', 'systemd', 'static-pod'] }}"
    then: Set apiserver_lb_form to auto, systemd or static-pod.
  - if: "{{ apiserver_lb_form == 'systemd' and not apiserver_lb_node.has_systemd }}"
    then: "systemd does not run on this node. Set apiserver_lb_form: static-pod."
  - if: "{{ apiserver_lb_form == 'static-pod' and not apiserver_lb_node.kubelet_server and apiserver_lb_joins_through_localhost | bool }}"
    then: >-
      From kubespray 2.30 this node joins through localhost, and kubelet starts no pod before it has joined. Set
      apiserver_lb_form: systemd, or set apiserver_loadbalancer_domain_name to the address to join through.
  - if: "{{ apiserver_lb_future_form == 'static-pod' and kubelet_static_pod_path | default(apiserver_lb_manifests) != apiserver_lb_manifests }}"
    then: "kubelet_static_pod_path keeps kubelet from the static pod. Set apiserver_lb_form: systemd."
  - if: "{{ apiserver_lb_seeds | select('match', ':') | list | length > 0 }}"
    then: The address of a control-plane node is unknown. Give each an ip, or an ip6 without ipv4_stack, or run without --limit.
  - if: "{{ apiserver_lb_replaced | length > 0 and apiserver_lb_node.kubelet_server | length > 0 and not apiserver_lb_node.kubelet_runs }}"
    then: This node has joined the cluster, but kubelet does not run, so nothing could be checked. Start kubelet first.
  - if: "{{ apiserver_lb_blocked_ports | length > 0 }}"
    then: >-
      Another program listens on port {{ apiserver_lb_blocked_ports | join(' and ') }}, at which a client looks for the
      API on loopback. Move that program, or point kube-proxy and Calico at a free loadbalancer_apiserver_port, and
      give kubespray --skip-tags kube-proxy so that it leaves kube-proxy there. If it is loadbalancer_apiserver.port, set
      apiserver_loadbalancer_domain_name to that balancer's name.
  - if: "{{ apiserver_lb_unreadable | length > 0 }}"
    then: "{{ apiserver_lb_unreadable | join(' and ') }} needs a variable that only kubespray has. Write its value out."
  - if: "{{ apiserver_lb_unmapped | length > 0 }}"
    then: >-
      There is no counterpart of {{ apiserver_lb_unmapped | join(', ') }}. Remove each from the inventory, or list it in
      apiserver_lb_ignored_settings.
  - if: "{{ apiserver_lb_floating | reject('match', apiserver_lb_address_pattern) | list | length > 0
            or apiserver_lb_floating | map('regex_search', ':') | unique | length != apiserver_lb_floating | length }}"
    then: Set kube_vip_address to an IP address, or to one of each family.
  - if: "{{ apiserver_lb_floating | length > 0 and apiserver_lb_forward not in ['auto', 'local', 'masquerade'] }}"
    then: Set kube_vip_lb_fwdmethod to local or masquerade. No other has a counterpart.
  - if: "{{ apiserver_lb_floating | length > 0 and apiserver_lb_forward == 'local' and apiserver_lb_floating_port | int != apiserver_lb_backend_port | int
            and apiserver_lb_extra_args | select('match', '--forward') | list | length == 0 }}"
    then: >-
      No apiserver listens on loadbalancer_apiserver.port. Make it kube_apiserver_port, or set kube_vip_lb_enable: true
      and kube_vip_lb_fwdmethod: masquerade.
  - if: "{{ apiserver_lb_floating | length > 0 and apiserver_lb_has_kube_vip | bool and apiserver_lb_node.kube_vip_serves | length > 0 }}"
    then: >-
      kube-vip still holds kube_vip_address. For one control-plane node at a time, with --limit, run kubespray's
      cluster.yml with --tags kube-vip, and then install.yml.
  - if: "{{ 'kube-vip.yml' in apiserver_lb_replaced and apiserver_lb_node.kube_vip_has_services
            and 'kube_vip_services_enabled' not in apiserver_lb_ignored_settings }}"
    then: >-
      kube-vip holds the addresses of Services. Keep it for them with kube_vip_enabled: true and
      kube_vip_controlplane_enabled: false, or list kube_vip_services_enabled in apiserver_lb_ignored_settings.
  - if: "{{ apiserver_lb_speaks_bgp | bool and kube_vip_arp_enabled | default(false) | bool }}"
    then: An address is announced in one way. Turn off kube_vip_arp_enabled or kube_vip_bgp_enabled.
  - if: "{{ apiserver_lb_wants_bgp | bool and apiserver_lb_has_kube_vip | bool and not kube_vip_arp_enabled | default(false) | bool }}"
    then: "kube-vip has this node's BGP sessions. Leave kube_vip_address to it with kube_vip_controlplane_enabled: true."
  - if: "{{ apiserver_lb_speaks_bgp | bool and kube_vip_leader_election_enabled | default(false) | bool
            and 'kube_vip_leader_election_enabled' not in apiserver_lb_ignored_settings }}"
    then: >-
      With BGP every fit node announces the address, so there is no counterpart of kube_vip_leader_election_enabled.
      Remove it from the inventory, or list it in apiserver_lb_ignored_settings.
  - if: "{{ apiserver_lb_speaks_bgp | bool and apiserver_lb_peers | length == 0 }}"
    then: kube_vip_bgp_enabled needs kube_vip_bgp_peeraddress or kube_vip_bgppeers.
  - if: "{{ apiserver_lb_peers | rejectattr('address') | list | length > 0 }}"
    then: Write each of kube_vip_bgppeers as ADDRESS:AS[:PASSWORD[:MULTIHOP[:PORT]]]. Further options have no counterpart.
  - if: "{{ apiserver_lb_lost | length > 0 }}"
    then: >-
      This node serves {{ apiserver_lb_lost | join(' and ') }}, and the inventory does not ask for that. If nothing needs
      it, set apiserver_lb_drop_vips: {{ apiserver_lb_lost | to_json }}.

---
# The seeds and the loopback VIPs.

# Each is [main_ip, main_access_ip] as kubespray derives them. It takes a node outside --limit from the fact cache.
apiserver_lb_find_addresses: >-
  {%- set found = {} -%}
  {%- for name in groups['kube_control_plane'] + [inventory_hostname] -%}
    {%- set host = hostvars[name] -%}
    {%- set cached = {} if name in ansible_play_hosts_all else host -%}
    {%- if host.ipv4_stack | default(true) | bool -%}
      {%- set given, access, fact = host.ip, host.access_ip, host.ansible_facts.default_ipv4.address | default(host.ansible_host) -%}
    {%- else -%}
      {%- set given, access, fact = host.ip6, host.access_ip6, host.ansible_facts.default_ipv6.address -%}
    {%- endif -%}
    {%- set own = given | default(cached.main_ip) | default(fact) | default('') -%}
    {%- set pair = [own, access | default(given) | default(cached.main_access_ip) | default(own)] -%}
    {%- set _ = found.update({name: pair | map('regex_replace', '^(.*:.*)$', '[\\1]') | list}) -%}
  {%- endfor -%}
  {{ found }}

# A control-plane node's own address is a seed even behind NAT: that is how the agent knows to leave the port alone.
apiserver_lb_seeds: >-
  {%- set hosts = [] -%}
  {%- for name in groups['kube_control_plane'] -%}
    {%- set _ = hosts.extend(apiserver_lb_addresses[name] | reverse if name == inventory_hostname else apiserver_lb_addresses[name][1:]) -%}
  {%- endfor -%}
  {{ hosts | unique | product([apiserver_lb_backend_port]) | map('join', ':') | list }}

apiserver_lb_has_kube_proxy: >-
  {{ 'addon/kube-proxy' not in kubeadm_init_phases_skip if kubeadm_init_phases_skip is defined else not (
       kube_proxy_remove | default(false) | bool
       or 'addon/kube-proxy' in kubeadm_init_phases_skip_default | default([])
       or {'calico': calico_bpf_enabled | default(false) | bool,
           'cilium': cilium_kube_proxy_replacement | default(false) | string | lower in ['strict', 'true', 'yes', 'on', '1'],
           'kube-router': kube_router_run_service_proxy | default(false) | bool}.get(kube_network_plugin | default('calico'), false)) }}

# kubespray points kube-proxy at the apiservers' port on loopback, whatever loadbalancer_apiserver_port says.
apiserver_lb_kube_proxy_will_move: >-
  {{ (apiserver_lb_kubespray_follows | bool or not apiserver_lb_cluster_answers) and 'kube-proxy' not in ansible_skip_tags
     and loadbalancer_apiserver is not defined and apiserver_lb_has_kube_proxy | bool }}

# From kubespray 2.30, nodes join through localhost when there is a loadbalancer_apiserver too.
apiserver_lb_joins_through_localhost: >-
  {{ loadbalancer_apiserver is defined and apiserver_loadbalancer_domain_name | default('localhost') in ['localhost', '127.0.0.1'] }}

# A port is a VIP only if a client is or will be pointed at it, since the proxy would keep it from an ingress.
apiserver_lb_find_ports: >-
  {%- set own, backend, outer = apiserver_lb_port | int, apiserver_lb_backend_port | int, apiserver_lb_outer_port | int -%}
  {%- set served = apiserver_lb_present_vips | select('match', '127.0.0.1:') | map('split', ':') | map('last') | map('int') | list -%}
  {%- set in_use = apiserver_lb_clients.values() | sort -%}
  {{ ([own]
      + ([backend] if apiserver_lb_is_control_plane | bool or backend in in_use or apiserver_lb_kube_proxy_will_move | bool else [])
      + ([outer] if apiserver_lb_joins_through_localhost | bool else [])
      + (in_use if apiserver_lb_node.manifests | intersect(apiserver_lb_proxies) else in_use | select('in', [outer] + served) | list))
     | unique }}

apiserver_lb_loopback_vips: >-
  {{ (['127.0.0.1'] + (['[::1]'] if ipv6_stack | default(enable_dual_stack_networks) | default(false) | bool else []))
     | product(apiserver_lb_ports) | map('join', ':') | list }}

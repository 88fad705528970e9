---
# What the survey's findings mean.
apiserver_lb_present_form: "{{ 'static-pod' if apiserver_lb_node['static-pod'] else 'systemd' if apiserver_lb_node.systemd else '' }}"

# A pod's paths under /host are its mounts, and nobody's choice.
apiserver_lb_present_args: >-
  {{ (apiserver_lb_node['static-pod'] | from_yaml).spec.containers[0].args[1:] | reject('search', '=/host/') | list
     if apiserver_lb_node['static-pod'] else
     apiserver_lb_node.systemd | regex_findall('(?m)^ExecStart=\S+ run (.*)$') | join | regex_findall('"[^"]*"|\S+') | map('trim', '"') | list }}

apiserver_lb_vip_pattern: '--(?:floating-)?vip[= ](\S+)'

# The flags speak for an agent that does not answer.
apiserver_lb_find_present_vips: >-
  {%- set seen = apiserver_lb_seen.vips | default([]) -%}
  {%- set given = apiserver_lb_present_args | join(' ') | regex_findall(apiserver_lb_vip_pattern) | join(',') | split(',') | select | list -%}
  {{ (given + seen | map(attribute='address') | list) | unique
     | reject('in', seen | selectattr('state', 'in', ['shadowed', 'unserved', 'yielded']) | map(attribute='address') | list) | list }}

# This gives the loopback port of each client that is pointed at one.
apiserver_lb_find_clients: >-
  {%- set maps = (apiserver_lb_maps.stdout | default('{}', true) | from_json).get('items', []) | selectattr('data', 'defined') | list -%}
  {%- set kube_proxy = maps | selectattr('metadata.name', '==', 'kube-proxy') | map(attribute='data') | first | default({}) -%}
  {%- set calico = maps | rejectattr('metadata.name', '==', 'kube-proxy') | map(attribute='data') | first | default({}) -%}
  {%- set servers = {'kubelet': apiserver_lb_node.kubelet_server, 'kube-proxy': kube_proxy.get('kubeconfig.conf', ''),
                     'Calico': 'https://' ~ calico.get('KUBERNETES_SERVICE_HOST') ~ ':' ~ calico.get('KUBERNETES_SERVICE_PORT')} -%}
  {%- set ports = {} -%}
  {%- for client, server in servers.items() -%}
    {%- for port in server | regex_findall('https://(?:localhost|127\.0\.0\.1|\[?::1\]?)(?::(\d+))?(?![\w.:-])') -%}
      {%- set _ = ports.update({client: port | default(443, true) | int}) -%}
    {%- endfor -%}
  {%- endfor -%}
  {{ ports }}

# Without eBPF nothing serves a VIP between two of its listeners, so bridge.sh does.
apiserver_lb_needs_bridge: >-
  {{ apiserver_lb_node.has_systemd and not ansible_check_mode and apiserver_lb_seen.ready | default(false)
     and apiserver_lb_present_vips | length > 0
     and apiserver_lb_seen.vips | rejectattr('address', 'match', '127\.|\[::1\]') | list | length == 0
     and apiserver_lb_seen.vips | rejectattr('dataplane', '==', 'proxy') | list | length == 0 }}

# This gives those of apiserver_lb_served that are not in apiserver_lb_kept. An IPv6 address may be written with or
# without its zeros.
apiserver_lb_lost_vips: >-
  {%- set kept = (apiserver_lb_kept + [apiserver_lb_drop_vips] | flatten) | map('lower') | map('regex_replace', '(?<=:)[0:]+', '') | list -%}
  {%- set lost = [] -%}
  {%- for vip in apiserver_lb_served if vip | lower | regex_replace('(?<=:)[0:]+', '') not in kept -%}
    {%- set _ = lost.append(vip) -%}
  {%- endfor -%}
  {{ lost | unique }}

# What all nodes share is left alone by a run that --limit keeps from some of them.
apiserver_lb_covers_all: >-
  {{ ansible_limit is not defined
     or (groups['kube_control_plane'] + groups['kube_node'] | default([]) + groups['calico_rr'] | default([]))
        | map('extract', hostvars) | selectattr('apiserver_lb_node', 'undefined') | list | length == 0 }}
apiserver_lb_wrote_calico: >-
  {{ '"apiserver-lb/' in apiserver_lb_maps.stdout | default('') }}
# A call that fails once the first control-plane node has joined is an error, and not a cluster that is yet to be made.
apiserver_lb_has_cluster: >-
  {{ apiserver_lb_cluster_answers or apiserver_lb_node.kubelet_server | length > 0 and not apiserver_lb_kubespray_follows | bool }}

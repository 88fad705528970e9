---
# All of this follows from kubespray's own variables, with kubespray's defaults.
apiserver_lb_bin: "{{ bin_dir | default('/usr/local/bin') }}"
apiserver_lb_config: "{{ kube_config_dir | default('/etc/kubernetes') }}"
apiserver_lb_ca: "{{ kube_cert_dir | default(apiserver_lb_config ~ '/ssl') }}/ca.crt"
apiserver_lb_manifests: "{{ kube_manifest_dir | default(apiserver_lb_config ~ '/manifests') }}"
apiserver_lb_manifest: "{{ apiserver_lb_manifests }}/apiserver-lb.yml"
# kubelet runs whatever lies among the manifests, so what is set aside goes elsewhere.
apiserver_lb_aside: "{{ apiserver_lb_config }}/apiserver-lb-replaced"
apiserver_lb_backend_port: "{{ kube_apiserver_port | default(6443) }}"
apiserver_lb_port: "{{ loadbalancer_apiserver_port | default(apiserver_lb_backend_port) }}"
apiserver_lb_is_control_plane: "{{ inventory_hostname in groups['kube_control_plane'] }}"
apiserver_lb_keeps_kube_vip: "{{ kube_vip_enabled | default(false) | bool and kube_vip_controlplane_enabled | default(false) | bool }}"
apiserver_lb_floating: >-
  {{ kube_vip_address | default('', true) if apiserver_lb_is_control_plane | bool and not apiserver_lb_keeps_kube_vip | bool else '' }}
# From kubespray 2.30, this is the port at which kubelet calls localhost.
apiserver_lb_outer_port: "{{ loadbalancer_apiserver.port | default(apiserver_lb_backend_port) }}"

apiserver_lb_former: >-
  {{ ['nginx-proxy.yml', 'haproxy.yml']
     + (['kube-vip.yml'] if apiserver_lb_floating and not kube_vip_enabled | default(false) | bool else []) }}

# A control-plane node's own address is a seed even behind NAT: that is how the agent knows to leave the port alone.
apiserver_lb_seeds: >-
  {%- set hosts = [] -%}
  {%- for node in groups['kube_control_plane'] | map('extract', hostvars) -%}
    {%- set own = node.main_ip | default(node.ip) | default(node.ansible_default_ipv4.address) | default(node.ansible_host) -%}
    {%- set _ = hosts.append(node.main_access_ip | default(node.access_ip) | default(own)) -%}
    {%- set _ = hosts.extend([own] if node.inventory_hostname == inventory_hostname else []) -%}
  {%- endfor -%}
  {{ hosts | unique | map('regex_replace', '^(.*:.*)$', '[\\1]') | product([apiserver_lb_backend_port]) | map('join', ':') | join(',') }}

apiserver_lb_vips: >-
  {{ (['127.0.0.1'] + (['[::1]'] if ipv6_stack | default(enable_dual_stack_networks) | default(false) | bool else []))
     | product([apiserver_lb_port, apiserver_lb_backend_port, apiserver_lb_outer_port] | map('int') | unique)
     | map('join', ':') | join(',') }}

apiserver_lb_masquerades: >-
  {{ kube_vip_lb_enable | default(false) | bool and kube_vip_lb_fwdmethod | default('local') == 'masquerade' }}

apiserver_lb_args: >-
  {{ ['--vip=' ~ apiserver_lb_vips, '--backend=' ~ apiserver_lb_seeds, '--calico-configmap=never',
      '--kubeconfig=' ~ apiserver_lb_config ~ '/kubelet.conf']
     + (['--health-addr=127.0.0.1:' ~ loadbalancer_apiserver_healthcheck_port]
        if loadbalancer_apiserver_healthcheck_port is defined else [])
     + (['--floating-vip=' ~ (('[%s]' if ':' in apiserver_lb_floating else '%s') % apiserver_lb_floating) ~ ':'
         ~ apiserver_lb_outer_port,
         '--forward=' ~ ('masquerade' if apiserver_lb_masquerades | bool else 'local')] if apiserver_lb_floating else [])
     + (['--interface=' ~ kube_vip_interface] if apiserver_lb_floating and kube_vip_interface | default('', true) else [])
     + apiserver_lb_extra_args }}

apiserver_lb_lbctl: "{{ apiserver_lb_bin }}/lbctl"
apiserver_lb_retries: "{{ (apiserver_lb_timeout | int) // 2 }}"

---
# Where things are on a node. kubespray's variables have kubespray's defaults, which another playbook does not see.
apiserver_lb_bin: "{{ bin_dir | default('/usr/local/bin') }}"
# Each release has a directory in here, so that a unit can go back to the programs that it had.
apiserver_lb_releases: "{{ apiserver_lb_bin }}/apiserver-lb.d"
apiserver_lb_config: "{{ kube_config_dir | default('/etc/kubernetes') }}"
apiserver_lb_ca: "{{ kube_cert_dir | default(apiserver_lb_config ~ '/ssl') }}/ca.crt"
apiserver_lb_manifests: "{{ kube_manifest_dir | default(apiserver_lb_config ~ '/manifests') }}"
# kubelet runs whatever lies among the manifests, so what is set aside goes elsewhere.
apiserver_lb_aside: "{{ apiserver_lb_config }}/apiserver-lb-replaced"
apiserver_lb_passwords: /etc/apiserver-lb/kube-vip
apiserver_lb_files:
  static-pod: "{{ apiserver_lb_manifests }}/apiserver-lb.yml"
  systemd: /etc/systemd/system/apiserver-lb.service
apiserver_lb_proxies: [nginx-proxy.yml, haproxy.yml]
apiserver_lb_kubectl: "{{ apiserver_lb_bin }}/kubectl --kubeconfig {{ apiserver_lb_config }}/admin.conf"

apiserver_lb_is_control_plane: "{{ 'kube_control_plane' in group_names }}"
apiserver_lb_backend_port: "{{ kube_apiserver_port | default(6443) }}"
apiserver_lb_port: "{{ loadbalancer_apiserver_port | default(apiserver_lb_backend_port) }}"
apiserver_lb_outer_port: "{{ loadbalancer_apiserver.port | default(apiserver_lb_backend_port) }}"
apiserver_lb_retries: "{{ (apiserver_lb_timeout | int) // 2 }}"
# A wrapper playbook sets this for the plays that come before kubespray's.
apiserver_lb_kubespray_follows: "{{ apiserver_lb_wrapped | default(false) }}"

---
- name: Find the manifests, in use and set aside
  ansible.builtin.find:
    paths: ["{{ apiserver_lb_manifests }}", "{{ apiserver_lb_aside }}", "{{ apiserver_lb_config }}"]
    patterns: [nginx-proxy.yml, haproxy.yml, kube-vip.yml, apiserver-lb.yml, kubelet.conf]
  register: apiserver_lb_found

- name: See whether kubelet runs
  ansible.builtin.wait_for:
    host: "{{ kubelet_healthz_bind_address | default('127.0.0.1') }}"
    port: "{{ kubelet_healthz_port | default(10248) }}"
    timeout: 1
  register: apiserver_lb_kubelet
  failed_when: false

- name: Remember both
  ansible.builtin.set_fact:
    apiserver_lb_paths: "{{ apiserver_lb_found.files | map(attribute='path') }}"
    apiserver_lb_live: "{{ apiserver_lb_kubelet.msg is not defined }}"

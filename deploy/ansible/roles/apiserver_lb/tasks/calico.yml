---
# apiserver_lb_calico is `publish` or `restore`. Before kubespray has made the cluster there is nothing to do.
- name: Look for the cluster and for lbctl
  ansible.builtin.stat:
    path: "{{ item }}"
  loop: ["{{ apiserver_lb_config }}/admin.conf", "{{ apiserver_lb_lbctl }}"]
  register: apiserver_lb_needed

- name: Change Calico's ConfigMap
  when: kube_network_plugin | default('calico') == 'calico' and apiserver_lb_needed.results | map(attribute='stat.exists') is all
  block:
    - name: Run lbctl calico
      ansible.builtin.command: >-
        {{ apiserver_lb_lbctl }} calico {{ apiserver_lb_calico }} -o json --kubeconfig {{ apiserver_lb_config }}/admin.conf
        {{ '--vip 127.0.0.1:' ~ apiserver_lb_backend_port if apiserver_lb_calico == 'publish' else '' }}
      register: apiserver_lb_map
      changed_when: apiserver_lb_map.rc == 0 and (apiserver_lb_map.stdout | from_json).changed
      # Another address, or the Tigera operator's map, is the operator's to change.
      failed_when: apiserver_lb_map.rc != 0 and '--always' not in apiserver_lb_map.stderr

    - name: Restart calico-node, which reads the ConfigMap only when it starts  # noqa: no-handler
      when: apiserver_lb_map is changed and 'rollout restart' in apiserver_lb_map.stdout
      ansible.builtin.command: >-
        {{ apiserver_lb_bin }}/kubectl --kubeconfig {{ apiserver_lb_config }}/admin.conf
        --namespace kube-system rollout restart daemonset/calico-node
      register: apiserver_lb_restart
      changed_when: apiserver_lb_restart.rc == 0
      failed_when: apiserver_lb_restart.rc != 0 and 'NotFound' not in apiserver_lb_restart.stderr

---
# apiserver_lb_calico is `publish` or `restore`. Before kubespray has made the cluster there is nothing to do.
- name: Change Calico's ConfigMap
  when:
    - kube_network_plugin | default('calico') == 'calico' and apiserver_lb_has_cluster | bool
    # Every node must serve the address. They do if the map has had it before, or if kube-proxy uses it.
    - apiserver_lb_covers_all | bool
      or apiserver_lb_calico == 'publish' and (apiserver_lb_wrote_calico | bool or 'kube-proxy' in apiserver_lb_clients)
  block:
    # Every node serves the first of these ports.
    - name: Run lbctl calico
      ansible.builtin.command:
        cmd: >-
          {{ apiserver_lb_bin }}/lbctl calico {{ apiserver_lb_calico }} -o json --kubeconfig {{ apiserver_lb_config }}/admin.conf
          {{ '--vip ' ~ apiserver_lb_loopback_vips | select('match', '127') | join(',') if apiserver_lb_calico == 'publish' else '' }}
          {{ '--dry-run' if ansible_check_mode else '' }}
        removes: "{{ apiserver_lb_bin }}/lbctl"
      register: apiserver_lb_map
      changed_when: apiserver_lb_map.stdout is search('"changed":\s*true')
      # Another address, or the Tigera operator's map, is the operator's to change.
      failed_when: apiserver_lb_map.rc != 0 and '--always' not in apiserver_lb_map.stderr
      check_mode: false

    # In revert.yml, kubespray may have been the one to change it.
    - name: Restart calico-node, which reads the ConfigMap only when it starts  # noqa: no-handler
      when: apiserver_lb_map is changed and 'rollout restart' in apiserver_lb_map.stdout
            or apiserver_lb_calico_was_local | default(false) and 'Calico' not in apiserver_lb_clients
      ansible.builtin.command: "{{ apiserver_lb_kubectl }} --namespace kube-system rollout restart daemonset/calico-node"
      register: apiserver_lb_restart
      changed_when: apiserver_lb_restart.rc == 0
      failed_when: apiserver_lb_restart.rc != 0 and 'NotFound' not in apiserver_lb_restart.stderr

    - name: Wait until no calico-node needs the VIP  # noqa: no-handler
      when: apiserver_lb_restart is changed and apiserver_lb_calico == 'restore'
      ansible.builtin.command: "{{ apiserver_lb_kubectl }} --namespace kube-system rollout status daemonset/calico-node --timeout=30m"
      changed_when: false

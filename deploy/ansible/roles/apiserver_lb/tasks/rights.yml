---
# apiserver_lb_rights is `apply` or `delete`. Before kubespray has made the cluster there is nothing to do.
- name: Change the rights that the agents have beyond kubelet's
  when: apiserver_lb_has_cluster | bool and (apiserver_lb_rights == 'apply' or apiserver_lb_covers_all | bool)
  ansible.builtin.command:
    cmd: >-
      {{ apiserver_lb_kubectl }} {{ apiserver_lb_rights }} --filename -
      {{ '--ignore-not-found' if apiserver_lb_rights == 'delete' else '' }} {{ '--dry-run=server' if ansible_check_mode else '' }}
    # Each file ends with a binding for the control-plane nodes. The second also has the Service that holds the drains.
    stdin: |
      {% for file in ['node-rights.yaml'] + (['cordon-rights.yaml'] if apiserver_lb_drain_on_cordon | bool or apiserver_lb_rights == 'delete' else []) %}
      ---
      {{ lookup('ansible.builtin.file', file) }}
      subjects:
      {% for host in groups['kube_control_plane'] %}
        - apiGroup: rbac.authorization.k8s.io
          kind: User
          name: {{ ('system:node:' ~ hostvars[host].kube_override_hostname | default(host, true) | lower) | to_json }}
      {% endfor %}
      {% endfor %}
  register: apiserver_lb_granted
  changed_when: apiserver_lb_granted.stdout is search('created|configured|deleted')
  check_mode: false

---
# apiserver_lb_rights is `apply` or `delete`. Before kubespray has made the cluster there is nothing to do.
- name: Change the rights that the agents have beyond kubelet's
  when: apiserver_lb_has_cluster | bool and (apiserver_lb_rights == 'apply' or apiserver_lb_covers_all | bool)
  ansible.builtin.command:
    cmd: >-
      {{ apiserver_lb_kubectl }} {{ apiserver_lb_rights }} --filename -
      {{ '--ignore-not-found' if apiserver_lb_rights == 'delete' else '' }} {{ '--dry-run=server' if ansible_check_mode else '' }}
    # The file ends with the binding that lets control-plane nodes keep the floating VIP's Lease.
    stdin: |
      {{ lookup('ansible.builtin.file', 'node-rights.yaml') }}
      subjects:
      {% for host in groups['kube_control_plane'] %}
        - apiGroup: rbac.authorization.k8s.io
          kind: User
          name: {{ ('system:node:' ~ hostvars[host].kube_override_hostname | default(host, true) | lower) | to_json }}
      {% endfor %}
      {% if apiserver_lb_rights == 'delete' %}
      ---
      # `lbctl drain --cluster` may have made this.
      {apiVersion: v1, kind: Service, metadata: {name: apiserver-lb, namespace: kube-system}}
      {% endif %}
  register: apiserver_lb_granted
  changed_when: apiserver_lb_granted.stdout is search('created|configured|deleted')
  check_mode: false

---
# apiserver_lb_rights is `apply` or `delete`. Before kubespray has made the cluster there is nothing to do.
- name: Change the rights that the agents have beyond kubelet's
  when: apiserver_lb_has_cluster | bool and (apiserver_lb_rights == 'apply' or apiserver_lb_covers_all | bool)
  ansible.builtin.command:
    cmd: >-
      {{ apiserver_lb_kubectl }} {{ apiserver_lb_rights }} --filename -
      {{ '--ignore-not-found' if apiserver_lb_rights == 'delete' else '' }} {{ '--dry-run=server' if ansible_check_mode else '' }}
    stdin: "{{ lookup('ansible.builtin.file', 'node-rights.yaml') }}"
  register: apiserver_lb_granted
  changed_when: apiserver_lb_granted.stdout is search('created|configured|deleted')
  check_mode: false

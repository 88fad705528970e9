---
# apiserver_lb_rights is `apply` or `delete`. Before kubespray has made the cluster there is nothing to do.
- name: Look for the cluster
  ansible.builtin.stat:
    path: "{{ apiserver_lb_config }}/admin.conf"
  register: apiserver_lb_admin

- name: Change the rights that the agents have beyond kubelet's
  when: apiserver_lb_admin.stat.exists
  ansible.builtin.command:
    cmd: >-
      {{ apiserver_lb_bin }}/kubectl --kubeconfig {{ apiserver_lb_config }}/admin.conf {{ apiserver_lb_rights }} --filename -
      {{ '--ignore-not-found' if apiserver_lb_rights == 'delete' else '' }}
    stdin: "{{ lookup('ansible.builtin.file', 'node-rights.yaml') }}"
  register: apiserver_lb_granted
  changed_when: apiserver_lb_granted.stdout is search('created|configured|deleted')

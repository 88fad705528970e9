---
# What a wrapper does after kubespray's playbook, which may have made the cluster or emptied Calico's ConfigMap.
- name: Check every node
  hosts: kube_control_plane:kube_node:calico_rr
  become: true
  gather_facts: false
  tasks:
    - name: Run the role's verify.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: verify

- name: Give the nodes their rights, and publish the VIP in Calico's ConfigMap
  hosts: kube_control_plane[0]
  become: true
  gather_facts: false
  max_fail_percentage: 0
  vars:
    apiserver_lb_rights: apply
    apiserver_lb_calico: publish
  tasks:
    - name: Run the role's rights.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: rights
    - name: Run the role's calico.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: calico

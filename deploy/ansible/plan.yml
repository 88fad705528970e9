---
# Prints what install.yml would do to each node, and changes nothing.
- name: Make kubespray's groups
  ansible.builtin.import_playbook: playbooks/parts/groups.yml

- name: Plan
  hosts: kube_control_plane:kube_node:calico_rr
  become: true
  gather_facts: false
  tasks:
    - name: Run the role's plan.yml
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: plan

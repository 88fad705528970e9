---
# kubespray makes these groups while it runs. Until they exist, group_vars/k8s_cluster is not read.
- name: Make kubespray's groups
  hosts: all
  gather_facts: false
  tags: always
  tasks:
    - name: Join the groups
      when: group_names | intersect(item.value) | length > 0
      ansible.builtin.group_by:
        key: "{{ item.key }}"
      with_dict:
        kube_control_plane: [kube-master]
        kube_node: [kube-node]
        calico_rr: [calico-rr]
        k8s_cluster: [kube_control_plane, kube_node, calico_rr, kube-master, kube-node, calico-rr]
      loop_control:
        label: "{{ item.key }}"
      changed_when: false

    # They give the seeds, so their variables are needed too.
    - name: Add the control-plane nodes outside --limit
      ansible.builtin.add_host:
        name: "{{ item }}"
        groups: [kube_control_plane, k8s_cluster]
      loop: "{{ (groups['kube_control_plane'] | default([]) + groups['kube-master'] | default([])) | reject('in', ansible_play_hosts_all) | list }}"
      changed_when: false

---
# kubespray has run, so every node that it has joined must now work.
- name: Survey the node
  ansible.builtin.import_tasks: survey.yml

- name: Check the node
  when: apiserver_lb_node.kubelet_server | length > 0 and not ansible_check_mode
  block:
    - name: Check that kubespray has pointed its clients at a VIP
      ansible.builtin.assert:
        quiet: true
        that: apiserver_lb_clients.values() | list is subset(apiserver_lb_ports)
        fail_msg: "The clients' ports on loopback are {{ apiserver_lb_clients }}, and the VIPs have {{ apiserver_lb_ports }}. Run install.yml."

    - name: Note that the agent has not changed
      ansible.builtin.set_fact:
        apiserver_lb_differs: false

    - name: Wait for the agent to prove its own path
      ansible.builtin.import_tasks: await.yml

    - name: Check its VIPs
      ansible.builtin.import_tasks: check.yml

---
# This needs no Python, which a node may lack until kubespray has bootstrapped it.
- name: Look at the operating system
  ansible.builtin.raw: >-
    cat /etc/os-release; PATH=$PATH:/opt/bin:/usr/sbin:/usr/libexec;
    for program in tar gzip ss; do command -v $program > /dev/null || echo "LACKS=$program"; done;
    command -v python3 || command -v python || command -v platform-python
    || command -v {{ ansible_python_interpreter | default('python3') | quote }} || echo LACKS=Python
  register: apiserver_lb_system
  changed_when: false
  check_mode: false

- name: Remember what kubespray has yet to install
  ansible.builtin.set_fact:
    apiserver_lb_lacks: "{{ apiserver_lb_system.stdout | regex_findall('(?m)^LACKS=(\\w+)') }}"

- name: Follow kubespray on Flatcar
  when: apiserver_lb_system.stdout is search('(?m)^ID="?flatcar\\b')
  block:
    - name: Use its directory for programs
      ansible.builtin.include_vars: flatcar.yml

    - name: Use its Python
      ansible.builtin.set_fact:
        ansible_interpreter_python_fallback: "{{ ansible_interpreter_python_fallback | default(['python3']) + ['/opt/bin/python'] }}"

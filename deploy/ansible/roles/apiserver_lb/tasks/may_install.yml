---
- name: Work out the node's future
  ansible.builtin.import_tasks: derive.yml

- name: Check the inventory
  vars:
    apiserver_lb_reasons: >-
      {{ apiserver_lb_refusals
         + ([] if apiserver_lb_tarball else ['Set apiserver_lb_tarball to the release tarball.'])
         + (['Set apiserver_lb_image to where you pushed the image, or set apiserver_lb_image_archive.']
            if apiserver_lb_future_form == 'static-pod' and not apiserver_lb_image_archive and apiserver_lb_image is match('localhost/') else []) }}
  ansible.builtin.assert:
    quiet: true
    that: apiserver_lb_reasons | length == 0
    fail_msg: "{{ apiserver_lb_reasons | join(' ') }}"

- name: Install slotguard from a .deb file
  ansible.builtin.apt:
    deb: "{{ slotguard_package }}"
  when: slotguard_package.endswith(".deb")

- name: Install slotguard
  ansible.builtin.package:
    name: "{{ slotguard_package }}"
  when: not slotguard_package.endswith(".deb")

- name: Write the settings, unless one is invalid
  ansible.builtin.template:
    src: 50-slotguard.conf.j2
    dest: /etc/condor/config.d/50-slotguard.conf
    mode: "0644"
    validate: /usr/bin/slotguard validate %s
  notify: Reload slotguard

- name: Start slotguard
  ansible.builtin.systemd_service:
    name: slotguard
    enabled: true
    state: started

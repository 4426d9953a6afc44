- name: Reload slotguard
  ansible.builtin.systemd_service:
    name: slotguard
    state: reloaded

galaxy_info:
  description: Installs, configures and starts slotguard on an HTCondor execute node
  license: Apache-2.0
  min_ansible_version: "2.15"

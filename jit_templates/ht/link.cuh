// One lane's connection to the same lane of the rank on its rail in another team.
#pragma once

#include "jit_templates/group/teams.cuh"

namespace laneway::ht {

// Offsets are in the group's window. Signals are numbered from 0 for each lane and team; see gin.cuh for the rest.
class Link {
 public:
  Link(const Peers& peers, int team)
      : peers_(peers),
        team_(team),
        context_(hw::block() % peers.contexts),
        firstSignal_(hw::block() / peers.contexts * peers.laneSignals) {}

  void put(uint64_t to, uint64_t from, uint32_t bytes, int signal) const {
    hw::put(peers_, context_, seat(), peers_.window, to, from, bytes, numberOf(signal, ownTeam(peers_)));
  }
  void raise(int signal, uint32_t amount) const {
    hw::raise(peers_, context_, seat(), numberOf(signal, ownTeam(peers_)), amount);
  }
  void putWord(uint64_t to, uint64_t value) const { hw::putWord(peers_, context_, seat(), to, value); }

  // What the other end has added to a signal.
  uint32_t signal(int signal) const { return hw::readSignal(peers_, context_, numberOf(signal, team_)); }

 private:
  int seat() const { return railSeat(peers_, team_); }
  int numberOf(int signal, int sender) const { return firstSignal_ + signal * kTeams + sender; }

  const Peers& peers_;
  int team_;
  int context_;
  int firstSignal_;
};

}  // namespace laneway::ht

// Package connect dials and accepts. It makes each TCP connection as package net
// does, finds out by marks and a greeting whether the peer is Ringlane, and gets
// lanes for the connection's stream. docs/protocol.md has the rules.
//
//   - dial.go and listener.go make the socket.
//   - marks.go and greeting.go recognise a peer.
//   - dialer.go asks for lanes, with the help of history.go and paths.go.
//   - acceptor.go grants them, when they reach the process's rendezvous.go.
//   - required.go and firstrelease.go serve networks that have no TCP to fall back to.
package connect

import (
	"errors"
	"net/netip"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// defaultMaxLoan is half of the default ring on shm.
const defaultMaxLoan = 512 << 10

// Settings are a dialer's or a listener's options, checked and completed.
type Settings struct {
	Network string // as the caller named it
	TCP     string // the network of the socket
	Allowed [link.Kinds]bool
	Lane    link.Options

	RingSize         int // or 0 for each link's default
	HandshakeTimeout time.Duration
	FixedLink        bool
	Fabric           Fabric
	Dir              string
	LockedMemory     int64
	OldSHMFromAnyone bool
}

// A Fabric says where RDMA may run, whatever address was dialed.
type Fabric struct {
	Names    []string // of interfaces and devices
	Prefixes []netip.Prefix
}

// IsSet reports whether the user has named any part of a fabric.
func (f Fabric) IsSet() bool { return len(f.Names)+len(f.Prefixes) > 0 }

// required reports whether connections must be on a fast link.
func (s *Settings) required() bool { return !s.Allowed[link.TCP] }

// fixed reports whether a lane, once attached, is for life.
func (s *Settings) fixed() bool { return s.FixedLink || s.required() }

// grace is for how long a connection that awaits its first lane does not count as being on TCP.
func (s *Settings) grace() time.Duration {
	if s.required() { // the program never sees it there
		return 24 * time.Hour
	}
	return s.HandshakeTimeout
}

func (s *Settings) maxLoan() int {
	if s.RingSize != 0 {
		return s.RingSize / 2
	}
	return defaultMaxLoan
}

// Failures holds, for each link, why it is not in use.
type Failures [link.Kinds]error

// A NoLinkError ends a dial or a listen that had no TCP to fall back to.
type NoLinkError struct{ Failures Failures }

func (e *NoLinkError) Error() string { return errors.Join(e.Failures[:]...).Error() }

// only returns the failures of the links that were allowed.
func (s *Settings) only(f Failures) error {
	for kind, allowed := range s.Allowed {
		if !allowed {
			f[kind] = nil
		}
	}
	return &NoLinkError{f}
}

var errDisabled = reason.New(reason.Disabled, "turned off (add it to Options.Links and RINGLANE_LINKS, or leave those unset)")

// obstacles returns the failures that the settings, or else the error given, put in the way of the fast links.
func (s *Settings) obstacles(err error) (f Failures) {
	for _, kind := range [...]link.Kind{link.SHM, link.RDMA} {
		if f[kind] = err; !s.Allowed[kind] {
			f[kind] = errDisabled
		}
	}
	return f
}

// all reports whether both fast links have failed.
func (f *Failures) all() bool { return f[link.SHM] != nil && f[link.RDMA] != nil }

// fill gives err to each fast link that has no failure yet.
func (f *Failures) fill(err error) {
	for _, kind := range [...]link.Kind{link.SHM, link.RDMA} {
		if f[kind] == nil {
			f[kind] = err
		}
	}
}

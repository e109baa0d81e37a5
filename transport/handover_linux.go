package transport

import (
	"hash/fnv"
	"net"

	"github.com/ringlane/ringlane/internal/handover"
	"github.com/ringlane/ringlane/transport/internal/link/rdma"
	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

func init() { handover.Of = handoverOf }

// handoverOf gives package message the means to move large buffers, which are
// no part of this package's API.
func handoverOf(conn net.Conn) handover.Link {
	c, ok := conn.(*Conn)
	if !ok {
		return nil
	}
	switch carrier := c.carrier.(type) {
	case *stream.Stream:
		return shm.Handover(carrier)
	case *rdma.Conn:
		return carrier.Handover(hashOf(c.local) ^ hashOf(c.remote))
	}
	return nil
}

// hashOf leaves out the zone, which each host names for itself.
func hashOf(a *net.TCPAddr) uint64 {
	h := fnv.New64a()
	_, _ = h.Write(append([]byte{byte(a.Port >> 8), byte(a.Port)}, a.IP.To16()...)) // never fails
	return h.Sum64()
}

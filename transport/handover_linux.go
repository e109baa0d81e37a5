package transport

import (
	"net"

	"github.com/cespare/xxhash/v2"

	"github.com/ringlane/ringlane/internal/handover"
	"github.com/ringlane/ringlane/transport/internal/rdma"
	"github.com/ringlane/ringlane/transport/internal/shm"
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
		return carrier.Handover(xxhash.Sum64String(c.local.String()) ^ xxhash.Sum64String(c.remote.String()))
	}
	return nil
}

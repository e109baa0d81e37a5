//go:build linux

package legacy

import (
	"math/rand/v2"
	"sync"

	"github.com/ringlane/ringlane/transport/internal/hostnet"
)

// ports names the dialing ends of this process's accepted connections. A real
// TCP port would cost each a second descriptor. The numbers lie outside the
// kernel's ephemeral range where it leaves room, so that they differ from
// those of TCP clients too, and are never privileged.
var ports portSet

const (
	firstPort = 1024
	portCount = 1<<16 - firstPort
)

type portSet struct {
	mu        sync.Mutex
	used      map[uint16]bool
	next      int
	ephemeral []int
}

func (p *portSet) take() (uint16, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.used == nil {
		p.used, p.next = map[uint16]bool{}, rand.IntN(portCount)
		p.ephemeral = hostnet.Sysctl("net/ipv4/ip_local_port_range", 32768, 60999)
	}
	low, high := p.ephemeral[0], p.ephemeral[1]
	roomOutside := len(p.used) < portCount-(high-low+1)-firstPort
	for range portCount {
		p.next = (p.next + 1) % portCount
		port := firstPort + p.next
		if (!roomOutside || port < low || port > high) && !p.used[uint16(port)] {
			p.used[uint16(port)] = true
			return uint16(port), true
		}
	}
	return 0, false
}

func (p *portSet) give(port uint16) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.used, port)
}

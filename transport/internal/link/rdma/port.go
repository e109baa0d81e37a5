//go:build linux

package rdma

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/shared"
)

// eventChannel serves every id of the process.
var eventChannel = shared.Resource[*cm.Channel]{Open: cm.Open}

// newID returns an id that holds a reference to eventChannel.
func newID(handler cm.Handler) (*cm.ID, error) {
	channel, err := eventChannel.Acquire()
	if err != nil {
		return nil, err
	}
	id, err := channel.NewID(cm.Config{Handler: handler})
	if err != nil {
		eventChannel.Release()
	}
	return id, err
}

func closeID(id *cm.ID) {
	_ = id.Close() // the kernel forgets the id whatever it reports
	eventChannel.Release()
}

const (
	// retryEvery is how often a port tries an address on which it could not listen.
	retryEvery = time.Second
	// reviewEvery is how often it asks for its addresses again otherwise.
	reviewEvery = 5 * time.Second
)

// A PortConfig describes a [Port].
type PortConfig struct {
	// Addresses returns where to listen now, or why there is nowhere. It is called every few seconds.
	Addresses func() ([]netip.AddrPort, error)
	// V6Only keeps the IPv6 wildcard from taking IPv4 too.
	V6Only bool
	// Request takes over the id of a request, and must end it with [Accept] or
	// [Reject]. It runs on the goroutine that all ids share, so it must not wait.
	Request func(id *cm.ID, privateData []byte)
}

// A Port listens for RDMA connections. It keeps trying where it cannot listen yet,
// and listens again after a device's removal or a bond's failover.
type Port struct {
	config PortConfig

	mu     sync.Mutex // never taken by an event handler, since closing an id waits for those
	ids    map[netip.AddrPort]*cm.ID
	err    error
	timer  *time.Timer
	closed bool
}

// OpenPort makes a first attempt to listen; [Port.Err] has its outcome.
func OpenPort(config PortConfig) *Port {
	p := newPort(config)
	p.update(nil)
	return p
}

func newPort(config PortConfig) *Port {
	countPorts(1)
	return &Port{config: config, ids: map[netip.AddrPort]*cm.ID{}}
}

// Err returns nil if the port is listening on some address, and otherwise why it is not.
func (p *Port) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.ids) > 0 {
		return nil
	}
	return p.err
}

// update closes an id that is lost, if there is one, and listens where it should.
func (p *Port) update(lost *cm.ID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return
	}
	wanted, failure := p.config.Addresses()
	for address, id := range p.ids {
		if id == lost || !slices.Contains(wanted, address) {
			delete(p.ids, address)
			closeID(id)
		}
	}
	for _, address := range wanted {
		if p.ids[address] == nil {
			_, err := p.listen(address)
			failure = cmp.Or(failure, err)
		}
	}
	p.err = classify(failure)
	next := reviewEvery
	if failure != nil {
		next = retryEvery
	}
	if p.timer == nil {
		p.timer = time.AfterFunc(next, func() { p.update(nil) })
	} else {
		p.timer.Reset(next)
	}
}

// listen adds one id, and returns its port number. The caller holds mu.
func (p *Port) listen(address netip.AddrPort) (port uint16, err error) {
	id, err := newID(p.event)
	if err != nil {
		return 0, err
	}
	if address.Addr().Is6() {
		err = id.SetIPv6Only(p.config.V6Only)
	}
	// The connections of an earlier listener may still hold the port.
	if err == nil && address.Port() != 0 {
		err = id.SetReuseAddr(true)
	}
	if err == nil {
		err = id.Bind(cm.IP(address))
	}
	if err == nil {
		err = id.Listen(0)
	}
	if err != nil {
		closeID(id)
		return 0, err
	}
	port = id.LocalAddr().AddrPort().Port()
	p.ids[netip.AddrPortFrom(address.Addr(), port)] = id
	return port, nil
}

func (p *Port) event(e cm.Event) {
	switch e.Type { //nolint:exhaustive // a listener gets no others
	case cm.EventConnectRequest:
		p.config.Request(e.ID, e.Peer.PrivateData)
	case cm.EventDeviceRemoval, cm.EventChannelError, cm.EventAddrChange:
		go p.update(e.ID)
	}
}

// Close stops listening. Request is not called once it has returned.
func (p *Port) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return
	}
	p.closed, p.err = true, cm.ErrClosed
	if p.timer != nil {
		p.timer.Stop()
	}
	for _, id := range p.ids {
		closeID(id)
	}
	clear(p.ids)
	countPorts(-1)
}

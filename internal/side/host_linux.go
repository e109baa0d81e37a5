package side

import (
	"context"
	"maps"
	"net"
	"slices"
	"sync"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/transport"
)

// A Host waits for the other end of a connection to make side channels, and
// owns those that it accepts. Its methods may be called concurrently.
type Host struct {
	Place
	secret  secret
	config  RailConfig
	allowed func(device string) bool
	running sync.WaitGroup
	arrived chan struct{} // closed when the first channel is up
	arrive  func()
	closing chan struct{}

	listener   *net.UnixListener // on shm
	cmListener *cm.ID            // on rdma

	mu      sync.Mutex
	closed  bool
	socket  *Socket
	callers map[*Socket]struct{} // those that have yet to send their proof
	rails   map[uint32]*Rail     // nil for one that is being set up
}

// Listen starts to wait for the guest. On rdma it accepts rails with the given
// configuration on the named devices, or on any if there are none.
func (p Place) Listen(config RailConfig, devices []string) (*Host, error) {
	h := &Host{
		Place: p, secret: newSecret(), config: config, allowed: allow(devices),
		arrived: make(chan struct{}), closing: make(chan struct{}),
		callers: map[*Socket]struct{}{}, rails: map[uint32]*Rail{},
	}
	h.arrive = sync.OnceFunc(func() { close(h.arrived) })
	listen := h.listenRails
	if p.Link == transport.LinkSHM {
		listen = h.listenSocket
	}
	if err := listen(); err != nil {
		return nil, err
	}
	return h, nil
}

func allow(devices []string) func(string) bool {
	return func(device string) bool { return len(devices) == 0 || slices.Contains(devices, device) }
}

// Invitation returns the bytes to send to the guest. Unless everyCard is set,
// they name only the path that the connection itself takes.
func (h *Host) Invitation(everyCard bool) []byte {
	i := invitation{Place: h.Place, secret: h.secret}
	if h.cmListener != nil {
		i.port = h.cmListener.LocalAddr().AddrPort().Port()
		if everyCard {
			i.addresses = advertise(localAddresses(h.allowed))
		}
	}
	return i.encode()
}

// Await waits until the guest has made its first channel.
func (h *Host) Await(ctx context.Context) error {
	select {
	case <-h.arrived:
		return nil
	case <-h.closing:
		return net.ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Socket returns the guest's socket, or nil. It is there by the time that [Guest.DialSocket] returns.
func (h *Host) Socket() *Socket {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.socket
}

// Rails returns the guest's rails. Each is there by the time that [Guest.DialRail] returns.
func (h *Host) Rails() []*Rail {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(h.rails)), func(r *Rail) bool { return r == nil })
}

// Fence destroys a rail. When it returns, nothing that was sent on that rail can land any more.
func (h *Host) Fence(id uint32) {
	h.mu.Lock()
	r := h.rails[id]
	h.mu.Unlock()
	if r != nil {
		r.Close()
	}
}

// Close stops listening and destroys every channel.
func (h *Host) Close() {
	h.mu.Lock()
	if h.closed {
		h.mu.Unlock()
		return
	}
	h.closed = true
	close(h.closing)
	for s := range h.callers {
		s.Close()
	}
	if h.socket != nil {
		h.socket.Close()
	}
	h.mu.Unlock()
	if h.listener != nil {
		_ = h.listener.Close() // it is closed already if the guest has come
	} else {
		closeID(h.cmListener)
	}
	h.running.Wait()
	for _, r := range h.Rails() {
		r.Close()
	}
}

//go:build linux

package connect

import (
	"net/netip"
	"slices"
	"sync"
)

// inProcess lets the two ends of a connection within this process know of each
// other. One goroutine may dial, ask for the link, and only then accept.
var inProcess = struct {
	sync.Mutex
	serials   uint64
	listeners map[uint16][]*Listener
	dialers   map[[2]netip.AddrPort]struct{} // the eager ones that have dialed those listeners
}{listeners: map[uint16][]*Listener{}, dialers: map[[2]netip.AddrPort]struct{}{}}

func (l *Listener) joinProcess() {
	inProcess.Lock()
	defer inProcess.Unlock()
	inProcess.serials++
	l.serial = inProcess.serials
	inProcess.listeners[l.address.Port()] = append(inProcess.listeners[l.address.Port()], l)
}

func (l *Listener) leaveProcess() {
	inProcess.Lock()
	defer inProcess.Unlock()
	port := l.address.Port()
	if inProcess.listeners[port] = slices.DeleteFunc(inProcess.listeners[port], func(other *Listener) bool { return other == l }); len(inProcess.listeners[port]) == 0 {
		delete(inProcess.listeners, port)
	}
}

// findListener returns this process's listener for a local address, if it has
// exactly one and no other process may share its socket.
func findListener(to netip.AddrPort) (found *Listener) {
	inProcess.Lock()
	defer inProcess.Unlock()
	for _, l := range inProcess.listeners[to.Port()] {
		if bound := l.address.Addr(); bound == to.Addr() || bound.IsUnspecified() && (bound.Is4() == to.Addr().Is4() || bound.Is6() && !l.v6only) {
			if found != nil || l.shared.Load() {
				return nil
			}
			found = l
		}
	}
	return found
}

func (d *dialer) ends() [2]netip.AddrPort {
	return [2]netip.AddrPort{addrPort(d.conn.Local), addrPort(d.conn.Remote)}
}

func (d *dialer) joinProcess() {
	if d.listener != nil {
		inProcess.Lock()
		defer inProcess.Unlock()
		inProcess.dialers[d.ends()] = struct{}{}
	}
}

func (d *dialer) leaveProcess() {
	if d.listener != nil && d.eager {
		inProcess.Lock()
		defer inProcess.Unlock()
		delete(inProcess.dialers, d.ends())
	}
}

// dialedInProcess reports whether an accepted connection's dialer is open in
// this process. It will then take a greeting, whatever it has written.
func dialedInProcess(c *Conn) bool {
	inProcess.Lock()
	defer inProcess.Unlock()
	_, ok := inProcess.dialers[[2]netip.AddrPort{addrPort(c.Remote), addrPort(c.Local)}]
	return ok
}

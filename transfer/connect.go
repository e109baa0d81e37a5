package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ringlane/ringlane/internal/side"
	"github.com/ringlane/ringlane/transport"
)

const (
	// connectTimeout bounds the making of one side channel.
	connectTimeout = 15 * time.Second
	// While a channel is missing, attempts to make it follow after a pause that doubles.
	minBackoff = 20 * time.Millisecond
	maxBackoff = 30 * time.Second
)

// connect makes the side channels that are missing. One call runs at a time.
func (p *Peer) connect() {
	err := p.meet()
	p.mu.Lock()
	defer p.mu.Unlock()
	c := &p.channels
	c.connecting = false
	_, mayChange := p.conn.(*transport.Conn)
	switch {
	case err == nil && (c.socket != nil || len(c.rails) >= c.mostRails):
		p.why, c.backoff = nil, 0
	case err != nil:
		p.why = err
		fallthrough
	default:
		if mayChange {
			p.reconnectLater()
		}
	}
}

// reconnectLater lets a batch start an attempt after a pause. An idle peer makes none.
func (p *Peer) reconnectLater() {
	c := &p.channels
	if c.connecting || c.due || c.retry != nil || p.err != nil {
		return
	}
	c.backoff = min(max(2*c.backoff, minBackoff), maxBackoff)
	c.retry = time.AfterFunc(c.backoff, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		c.due, c.retry = true, nil
	})
}

// reconnectIfDue needs mu, and a peer that has not failed.
func (p *Peer) reconnectIfDue() {
	if c := &p.channels; c.due {
		c.due, c.connecting = false, true
		p.running.Go(p.connect)
	}
}

func (p *Peer) meet() error {
	place, err := side.Locate(p.conn)
	if err != nil {
		return err
	}
	p.mu.Lock()
	ask := p.request(header{kind: kindAsk}, nil)
	p.mu.Unlock()
	if err := p.await(p.life, ask); err != nil {
		return err
	}
	guest, err := place.Accept(ask.body)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(p.life, connectTimeout)
	defer cancel()
	if place.Link == transport.LinkSHM {
		return p.dialSocket(ctx, guest)
	}
	return p.dialRails(ctx, guest)
}

func (p *Peer) dialSocket(ctx context.Context, guest *side.Guest) error {
	socket, err := guest.DialSocket(ctx)
	if err != nil {
		return fmt.Errorf("reach the peer's socket for memory files: %w", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if old := p.channels.socket; old != nil {
		old.Close()
	}
	p.channels.socket = socket
	p.channels.epoch++
	return nil
}

func (p *Peer) dialRails(ctx context.Context, guest *side.Guest) error {
	devices := p.engine.config.Devices
	paths := guest.Paths(devices)
	if len(paths) == 0 {
		return fmt.Errorf("none of the devices %q reaches one that the peer uses (check Config.Devices on both ends)", devices)
	}
	if err := p.spin.prepare(p); err != nil {
		return err
	}
	errs := make([]error, len(paths))
	var dialing sync.WaitGroup
	p.mu.Lock()
	c := &p.channels
	c.mostRails = max(c.mostRails, len(paths))
	for i, path := range paths {
		if !slices.ContainsFunc(c.rails, func(r *rail) bool { return r.path.Card == path.Card }) {
			c.lastRail++
			number := c.lastRail
			dialing.Go(func() { errs[i] = p.dialRail(ctx, guest, path, number) })
		}
	}
	p.mu.Unlock()
	dialing.Wait()
	return errors.Join(errs...)
}

func (p *Peer) dialRail(ctx context.Context, guest *side.Guest, path side.Path, number uint32) error {
	r, err := guest.DialRail(ctx, path, number, side.RailConfig{Domain: &p.engine.local, Event: p.railEvent})
	if err != nil {
		return err
	}
	if err = r.Probe(ctx); err != nil {
		err = fmt.Errorf("send a full-sized packet from %v to %v: %w (check the MTU along the path)", path.Local, path.Remote, err)
	} else {
		err = p.addRail(&rail{Rail: r, path: path})
	}
	if err != nil {
		r.Close()
	}
	return err
}

func (p *Peer) addRail(r *rail) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil {
		return p.err
	}
	p.channels.rails = append(slices.Clip(p.channels.rails), r)
	p.channels.epoch++
	if len(p.channels.rails) == 1 {
		signal(p.channels.firstRail)
	}
	p.tend() // it may have failed already
	return nil
}

// closeChannels follows the end of the peer's goroutines, which have closed the rails.
func (p *Peer) closeChannels() {
	p.spin.close()
	p.mu.Lock()
	defer p.mu.Unlock()
	c := &p.channels
	if c.socket != nil {
		c.socket.Close()
	}
	for _, timer := range []*time.Timer{c.retry, c.watchdog} {
		if timer != nil {
			timer.Stop()
		}
	}
}

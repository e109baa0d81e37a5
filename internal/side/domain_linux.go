package side

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/ringlane/ringlane/verbs"
)

// A Domain is a protection domain on each card that its rails use. Whoever has a
// target rail in it can reach all the memory exposed in it, since keys are easy
// to guess. The zero value is empty, and methods may be called concurrently.
type Domain struct {
	mu     sync.Mutex
	closed bool
	cards  map[*verbs.Context]*Card
}

// A Card is one device's part of a domain. It keeps memory pinned while rails
// come and go, until the domain is closed or the device is removed.
type Card struct {
	// Name is the device's name.
	Name string

	pd      *verbs.PD
	channel *verbs.CompChannel
	pins    sync.Map // *Memory to *pin
	destroy sync.Once

	mu     sync.RWMutex // held shared while an object is made in pd
	closed bool

	railsMu sync.Mutex
	rails   map[*Rail]struct{}
}

func (d *Domain) card(device *verbs.Context) (*Card, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, net.ErrClosed
	}
	if c := d.cards[device]; c != nil {
		return c, nil
	}
	pd, err := device.AllocPD()
	if err != nil {
		return nil, err
	}
	channel, err := device.CreateCompChannel()
	if err != nil {
		return nil, errors.Join(err, pd.Close())
	}
	c := &Card{Name: device.Device().Name, pd: pd, channel: channel, rails: map[*Rail]struct{}{}}
	if d.cards == nil {
		d.cards = map[*verbs.Context]*Card{}
	}
	d.cards[device] = c
	go func() {
		c.close(c.dispatch()) // removing a device waits for its objects to be closed
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.cards, device)
	}()
	return c, nil
}

// Close destroys the domain's rails and unpins its memory.
func (d *Domain) Close() {
	d.mu.Lock()
	d.closed = true
	cards := slices.Collect(maps.Values(d.cards))
	d.mu.Unlock()
	for _, c := range cards {
		c.close(net.ErrClosed)
	}
}

// dispatch passes on completion events until the card is closed or removed.
func (c *Card) dispatch() error {
	for {
		cq, err := c.channel.Wait(context.Background())
		if err != nil {
			return err
		}
		if r, ok := cq.UserData().(*Rail); ok {
			r.armed.Store(false)
			r.event()
		}
	}
}

func (c *Card) close(cause error) {
	c.destroy.Do(func() {
		c.mu.Lock()
		c.closed = true
		c.mu.Unlock()
		c.railsMu.Lock()
		rails := slices.Collect(maps.Keys(c.rails))
		c.railsMu.Unlock()
		for _, r := range rails {
			r.fail(cause)
		}
		for _, r := range rails {
			r.Close()
		}
		for m := range c.pins.Range {
			m.(*Memory).unpin(c)
		}
		insist(c.channel)
		insist(c.pd)
	})
}

// insist closes an object that nothing depends on any more. A driver short of
// memory can refuse even that, so it is asked again for about a minute.
func insist(c io.Closer) {
	for pause := time.Millisecond; pause < time.Minute; pause *= 2 {
		if err := c.Close(); err == nil || errors.Is(err, verbs.ErrClosed) {
			return
		}
		time.Sleep(pause)
	}
}

// Memory is bytes that cards may pin. Its methods may be called concurrently.
type Memory struct {
	// Bytes must stay mapped until Close.
	Bytes []byte
	// ReadOnly is set for bytes that this process may not write.
	ReadOnly bool

	mu     sync.Mutex
	closed bool
	cards  map[*Card]struct{}
}

// A pin is a registration, or a failure to make one.
type pin struct {
	mr       *verbs.MR
	writable bool
	err      error
	when     time.Time
}

// pinRetry is how long a failure to pin is remembered. Failing can take as long as pinning.
const pinRetry = 5 * time.Second

// Pin registers the memory with the card, unless it is registered there already,
// and returns the key for the peer. The access is the same in every call for one card.
func (m *Memory) Pin(c *Card, access Access) (Key, error) {
	p := c.pinOf(m)
	if p.due() {
		p = m.register(c, access)
	}
	if p.err != nil {
		return Key{}, p.err
	}
	return Key{p.mr.Addr(), p.mr.RKey()}, nil
}

// Pinned returns the key for local use, if [Memory.Pin] has succeeded and, where
// written is set, the card may write the memory. It does not block.
func (m *Memory) Pinned(c *Card, written bool) (Key, bool) {
	p := c.pinOf(m)
	if p == nil || p.err != nil || written && !p.writable {
		return Key{}, false
	}
	return Key{p.mr.Addr(), p.mr.LKey()}, true
}

func (c *Card) pinOf(m *Memory) *pin {
	value, _ := c.pins.Load(m)
	p, _ := value.(*pin)
	return p
}

func (p *pin) due() bool { return p == nil || p.err != nil && time.Since(p.when) > pinRetry }

func (m *Memory) register(c *Card, access Access) *pin {
	m.mu.Lock()
	defer m.mu.Unlock()
	c.mu.RLock()
	defer c.mu.RUnlock()
	if m.closed || c.closed {
		return &pin{err: net.ErrClosed}
	}
	if p := c.pinOf(m); !p.due() {
		return p
	}
	var rights verbs.Access
	if access&PeerReads != 0 {
		rights |= verbs.RemoteRead
	}
	if access&PeerWrites != 0 {
		rights |= verbs.RemoteWrite
	}
	p := &pin{writable: !m.ReadOnly}
	if p.writable {
		p.mr, p.err = c.pd.RegisterMR(m.Bytes, rights|verbs.LocalWrite)
	}
	// Linux does not pin a file's pages for writing, even in a writable mapping.
	if m.ReadOnly || p.err != nil && access&PeerWrites == 0 && !errors.Is(p.err, verbs.ErrLockedMemory) {
		p.writable = false
		p.mr, p.err = c.pd.RegisterMR(m.Bytes, rights)
	}
	p.when = time.Now()
	if m.cards == nil {
		m.cards = map[*Card]struct{}{}
	}
	m.cards[c] = struct{}{}
	c.pins.Store(m, p)
	return p
}

func (m *Memory) unpin(c *Card) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unpinLocked(c)
}

func (m *Memory) unpinLocked(c *Card) {
	if p := c.pinOf(m); p != nil && p.err == nil {
		insist(p.mr)
	}
	c.pins.Delete(m) // last, so that a closing card waits for the above
	delete(m.cards, c)
}

// Close ends every key to the memory. No card touches it afterwards.
func (m *Memory) Close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = true
	for c := range m.cards {
		m.unpinLocked(c)
	}
}

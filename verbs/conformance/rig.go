//go:build linux

package conformance

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"

	"github.com/ringlane/ringlane/verbs"
)

// A rig is the state of one running check. Its methods end the check at the
// first failure, as testing's Fatal does, so only the check's goroutine calls them.
type rig struct {
	ctx     context.Context
	device  *verbs.Context
	rand    *rand.ChaCha8
	closers []io.Closer
}

// failure is the panic that unwinds a failed check.
type failure struct{ err error }

func run(ctx context.Context, device *verbs.Context, body func(*rig)) (err error) {
	r := &rig{ctx: ctx, device: device, rand: rand.NewChaCha8([32]byte{})}
	defer func() {
		switch p := recover().(type) {
		case nil:
		case failure:
			err = p.err
		default:
			panic(p)
		}
		for _, c := range slices.Backward(r.closers) {
			if closeErr := c.Close(); !errors.Is(closeErr, verbs.ErrClosed) {
				err = errors.Join(err, closeErr)
			}
		}
		if err != nil {
			err = fmt.Errorf("loopback on %s with provider %s: %w", device.Device().Name, device.Provider(), err)
		}
	}()
	body(r)
	return nil
}

func (r *rig) must(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func (r *rig) require(ok bool, format string, args ...any) {
	if !ok {
		r.must(fmt.Errorf(format, args...))
	}
}

func (r *rig) need(supported bool, feature string) {
	r.require(supported, "%s: %w", feature, errors.ErrUnsupported)
}

func (r *rig) equal(what string, got, want uint32) {
	r.require(got == want, "%s is %#x, not %#x", what, got, want)
}

func (r *rig) sameBytes(what string, got, want []byte) {
	r.require(bytes.Equal(got, want), "%s of %d bytes left other bytes than it should", what, len(want))
}

// refused requires that err matches want.
func (r *rig) refused(what string, err, want error) {
	r.require(errors.Is(err, want), "%s gave %q, not %q", what, fmt.Sprint(err), want.Error())
}

// own closes c when the check ends, unless err says that there is no c.
func (r *rig) own(c io.Closer, err error) {
	r.must(err)
	r.closers = append(r.closers, c)
}

func (r *rig) random(n int) []byte {
	b := make([]byte, n)
	_, _ = r.rand.Read(b) // never fails
	return b
}

func (r *rig) expectEvent(ch *verbs.CompChannel, want *verbs.CQ) {
	cq, err := ch.Wait(r.ctx)
	r.require(err == nil, "no completion event: %w", err)
	r.require(cq == want, "a completion event names the wrong CQ")
}

// loopback returns the path from an active port to itself, and the port's MTU.
func (r *rig) loopback() (verbs.AHAttr, verbs.MTU) {
	r.need(!r.device.Device().IWARP, "connecting without the connection manager")
	gids, err := r.device.GIDs()
	r.must(err)
	slices.SortStableFunc(gids, func(a, b verbs.GIDEntry) int { return cmp.Compare(rank(a), rank(b)) })
	for _, e := range gids {
		port, err := r.device.QueryPort(e.Port)
		r.must(err)
		if port.State == verbs.PortActive {
			global := port.LinkLayer == verbs.Ethernet || port.GRHRequired
			return verbs.AHAttr{Port: e.Port, DLID: port.LID, Global: global, DGID: e.GID, SGIDIndex: uint8(e.Index), HopLimit: 1}, port.ActiveMTU
		}
	}
	panic(failure{errors.New("no port is active and has an address (bring the interface up and give it one; InfiniBand needs a subnet manager)")})
}

// rank is lowest for the GIDs that the connection manager is likeliest to use.
func rank(e verbs.GIDEntry) int {
	switch addr := e.GID.Addr(); {
	case e.Type != verbs.GIDTypeRoCEv2:
		return 3
	case addr.IsLinkLocalUnicast():
		return 2
	case addr.Is6():
		return 1
	}
	return 0
}

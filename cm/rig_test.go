//go:build linux

package cm_test

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/verbs"
)

func TestMain(m *testing.M) { proctest.Main(m) }

// rig is a test's channel, with helpers that end the test on failure. All that
// they make is closed with the test.
type rig struct {
	*testing.T
	ctx     context.Context
	channel *cm.Channel
	// Where the device is: the lab's two guests, or two addresses of the model.
	self, peer netip.Addr
	model      *model.Model // nil in the lab
	tap        *tap
}

func newRig(t *testing.T, self, peer netip.Addr) *rig {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	t.Cleanup(cancel)
	r := &rig{T: t, ctx: ctx, self: self, peer: peer, tap: startTap(t)}
	r.channel = r.open()
	return r
}

// labRig runs on the lab's kernel.
func labRig(t *testing.T) *rig {
	labtest.Need(t)
	leaktest.Check(t)
	return newRig(t, labtest.Self.IPv4(), labtest.Peer.IPv4())
}

// modelRig runs on the software device.
func modelRig(t *testing.T) *rig { return machineRig(t, model.Machine{}) }

func machineRig(t *testing.T, machine model.Machine) *rig {
	leaktest.Check(t)
	m := model.StartWith(t, machine)
	t.Cleanup(func() {
		if live := m.Counters().Live; live != (model.Live{}) {
			t.Errorf("left on the device: %+v", live)
		}
	})
	r := newRig(t, netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2"))
	r.model = m
	return r
}

// awaitIdle waits until the device holds nothing, although the channel is open.
func (r *rig) awaitIdle() {
	r.Helper()
	if r.model == nil {
		labtest.Self.AwaitIdle(r)
		return
	}
	r.until("no id is left", func() bool { return r.model.Counters().Live.IDs == 0 })
}

func (r *rig) run(name string, f func(*rig)) {
	r.Run(name, func(t *testing.T) {
		sub := *r
		sub.T = t
		f(&sub)
	})
}

// another returns a rig with a channel of its own.
func (r *rig) another() *rig {
	other := *r
	other.channel = r.open()
	return &other
}

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// fails checks that err matches want and that its text has the given words.
func (r *rig) fails(err, want error, words string) {
	r.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), words) {
		r.Fatalf("got error %v; want %v, with %q", err, want, words)
	}
}

func (r *rig) closeLater(c interface{ Close() error }) {
	r.Cleanup(func() {
		if err := c.Close(); err != nil {
			r.Error(err)
		}
	})
}

func (r *rig) open() *cm.Channel {
	r.Helper()
	channel, err := cm.Open()
	r.ok(err)
	r.closeLater(channel)
	return channel
}

func (r *rig) id(config cm.Config) *cm.ID {
	r.Helper()
	id, err := r.channel.NewID(config)
	r.ok(err)
	r.closeLater(id)
	return id
}

func at(ip netip.Addr, port uint16) cm.Addr { return cm.IP(netip.AddrPortFrom(ip, port)) }

func portOf(id *cm.ID) uint16 { return id.LocalAddr().AddrPort().Port() }

func (r *rig) bound(config cm.Config, ip netip.Addr) *cm.ID {
	r.Helper()
	id := r.id(config)
	r.ok(id.Bind(at(ip, 0)))
	return id
}

func (r *rig) listener(config cm.Config, ip netip.Addr) *cm.ID {
	r.Helper()
	id := r.bound(config, ip)
	r.ok(id.Listen(0))
	return id
}

func (r *rig) resolved(config cm.Config, dst cm.Addr) *cm.ID {
	r.Helper()
	id := r.id(config)
	r.ok(id.Resolve(r.ctx, cm.Addr{}, dst))
	return id
}

func (r *rig) request(listener *cm.ID) (*cm.ID, cm.Peer) {
	r.Helper()
	id, peer, err := listener.NextRequest(r.ctx)
	r.ok(err)
	r.closeLater(id)
	return id, peer
}

func (r *rig) next(id *cm.ID, want cm.EventType) cm.Event {
	r.Helper()
	event, err := id.NextEvent(r.ctx)
	if err != nil || event.Type != want {
		r.Fatalf("got event %v (%v), error %v; want %v", event.Type, event.Err, err, want)
	}
	return event
}

// until polls a condition.
func (r *rig) until(what string, done func() bool) {
	r.Helper()
	for !done() {
		if r.ctx.Err() != nil {
			r.Fatal("still waiting until", what)
		}
		time.Sleep(time.Millisecond)
	}
}

// The layout of an end's memory.
const (
	slotSize   = 256
	slots      = 16 // for receives, each posted with its index as ID
	scratch    = slots * slotSize
	memorySize = scratch + 4096

	allAccess = verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite
)

// end is an id with a queue pair that has all its receives posted.
type end struct {
	*cm.ID
	pd           *verbs.PD
	sends, recvs *verbs.CQ
	qp           *verbs.QP
	mr           *verbs.MR
}

// newEnd leaves the queue pair in the reset state.
func newEnd(id *cm.ID) (_ *end, err error) {
	device, err := id.Device()
	if err != nil {
		return nil, err
	}
	e := &end{ID: id}
	if e.pd, err = device.AllocPD(); err != nil {
		return nil, err
	}
	for _, cq := range []**verbs.CQ{&e.sends, &e.recvs} {
		if *cq, err = device.CreateCQ(verbs.CQConfig{Entries: 2 * slots, Waitable: true}); err != nil {
			return nil, err
		}
	}
	if e.mr, err = e.pd.AllocMR(memorySize, allAccess); err != nil {
		return nil, err
	}
	e.qp, err = e.pd.CreateQP(verbs.QPConfig{
		Type: id.QPType(), SendCQ: e.sends, RecvCQ: e.recvs, SignalAll: true,
		Cap: verbs.QPCap{MaxSendWR: slots, MaxRecvWR: slots, MaxInline: 128},
	})
	return e, err
}

func attachEnd(id *cm.ID, config cm.QPConfig) (*end, error) {
	e, err := newEnd(id)
	if err == nil {
		err = id.AttachQP(e.qp, config)
	}
	for slot := 0; slot < slots && err == nil; slot++ {
		err = e.postRecv(slot)
	}
	return e, err
}

func (e *end) Close() error {
	return errors.Join(e.ID.Close(), e.qp.Close(), e.mr.Close(), e.sends.Close(), e.recvs.Close(), e.pd.Close())
}

func (e *end) postRecv(slot int) error {
	_, err := e.qp.PostRecv([]verbs.RecvWR{{ID: uint64(slot), SGL: []verbs.SGE{e.mr.SGE(slot*slotSize, slotSize)}}})
	return err
}

func complete(ctx context.Context, cq *verbs.CQ) (verbs.WC, error) {
	var wc [1]verbs.WC
	if _, err := cq.Wait(ctx, wc[:]); err != nil {
		return wc[0], err
	}
	return wc[0], wc[0].Err()
}

// post runs one request to its completion.
func (e *end) post(ctx context.Context, wr verbs.SendWR) error {
	if _, err := e.qp.PostSend([]verbs.SendWR{wr}); err != nil {
		return err
	}
	_, err := complete(ctx, e.sends)
	return err
}

func (e *end) send(ctx context.Context, message string) error {
	return e.post(ctx, verbs.SendWR{Op: verbs.OpSend, Inline: []byte(message)})
}

// recv returns the next message, with its routing header if it is a datagram.
func (e *end) recv(ctx context.Context) (string, verbs.WC, error) {
	wc, err := complete(ctx, e.recvs)
	if err != nil {
		return "", wc, err
	}
	message := string(e.mr.Bytes()[wc.ID*slotSize:][:wc.Len])
	return message, wc, e.postRecv(int(wc.ID))
}

func (r *rig) attach(id *cm.ID, config cm.QPConfig) *end {
	r.Helper()
	e, err := attachEnd(id, config)
	r.ok(err)
	r.closeLater(e)
	return e
}

// payload returns the next message without any routing header.
func (r *rig) payload(e *end) string {
	r.Helper()
	message, _, err := e.recv(r.ctx)
	r.ok(err)
	if e.QPType() == verbs.UD {
		return message[verbs.GRHSize:]
	}
	return message
}

func (r *rig) expect(e *end, want string) {
	r.Helper()
	if got := r.payload(e); got != want {
		r.Fatalf("received %q, want %q", got, want)
	}
}

func (r *rig) exchange(a, b *end) {
	r.Helper()
	r.ok(a.send(r.ctx, "ping"))
	r.expect(b, "ping")
	r.ok(b.send(r.ctx, "pong"))
	r.expect(a, "pong")
}

// dial starts a connection to a listener, and returns its two ends before Accept.
func (r *rig) dial(listener *cm.ID, p cm.Params) (client, server *end, request cm.Peer) {
	r.Helper()
	config := cm.Config{PortSpace: listener.PortSpace(), QPType: listener.QPType()}
	client = r.attach(r.resolved(config, listener.LocalAddr()), cm.QPConfig{})
	r.ok(client.StartConnect(p))
	id, request := r.request(listener)
	return client, r.attach(id, cm.QPConfig{}), request
}

func (r *rig) connect(listener *cm.ID) (client, server *end) {
	r.Helper()
	client, server, _ = r.dial(listener, cm.Params{})
	r.ok(server.Accept(r.ctx, cm.Params{}))
	r.next(client.ID, cm.EventEstablished)
	return client, server
}

func (r *rig) attr(e *end) verbs.QPAttr {
	r.Helper()
	attr, err := e.qp.Query()
	r.ok(err)
	return attr
}

func (r *rig) dest(e *end, path verbs.AHAttr, qpn, qkey uint32) verbs.Dest {
	r.Helper()
	ah, err := e.pd.CreateAH(path)
	r.ok(err)
	r.closeLater(ah)
	return ah.Dest(qpn, qkey)
}

// sendTo sends a datagram with its queue pair's number as the immediate, as the stock tools do.
func (r *rig) sendTo(e *end, to verbs.Dest, message string) {
	r.Helper()
	r.ok(e.post(r.ctx, verbs.SendWR{Op: verbs.OpSendImm, Imm: e.qp.Num(), Inline: []byte(message), Dest: to}))
}

// sender receives a datagram and returns the way back.
func (r *rig) sender(e *end) verbs.Dest {
	r.Helper()
	message, wc, err := e.recv(r.ctx)
	r.ok(err)
	device, err := e.Device()
	r.ok(err)
	path, err := device.ReplyPath(&wc, []byte(message), e.Port())
	r.ok(err)
	return r.dest(e, path, wc.SrcQPN, cm.UDQKey)
}

var datagrams = cm.Config{PortSpace: cm.PortSpaceUDP}

// spareQPN starts a range of queue pair numbers that no device here gives out,
// for handshakes that need no queue pair. A number in use is rejected as stale.
const spareQPN = 0xf00000

//go:build linux

package device

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// Event types of the connection manager (enum rdma_cm_event_type).
const (
	cmAddrResolved    = 0
	cmAddrError       = 1
	cmRouteResolved   = 2
	cmRouteError      = 3
	cmConnectRequest  = 4
	cmConnectResponse = 5
	cmUnreachable     = 7
	cmRejected        = 8
	cmEstablished     = 9
	cmDisconnected    = 10
	cmDeviceRemoval   = 11
	cmMulticastJoin   = 12
	cmMulticastError  = 13
	cmAddrChange      = 14
	cmTimewaitExit    = 15
)

// A manager is the machine's connection manager (core/ucma.c, core/cma.c, core/cm.c).
type manager struct {
	ids      table[*cmID]
	joins    table[*join]
	ports    map[portKey][]*cmID
	nextPort uint16
	held     []message // until the network is back

	requestsToLose int
}

// A message is on its way from an id to its peer.
type message struct {
	from    *cmID
	deliver func()
}

// transmit delivers a message between two ids. The manager retransmits for a
// minute or more, so a cut only delays it.
func (id *cmID) transmit(deliver func()) {
	if d := id.dev; id.card.reaches(d.cardWith(id.remote.Addr())) {
		deliver()
	} else {
		d.held = append(d.held, message{id, deliver})
	}
}

func (d *device) retransmit() {
	held := d.held
	d.held = nil
	for _, m := range held {
		m.from.transmit(m.deliver)
	}
}

type idState int

const (
	idIdle idState = iota
	idBound
	idListening
	idAddrResolved
	idRouteResolved
	// From here on the id has, or had, a peer.
	idRequestSent
	idRequestReceived
	idReplySent
	idReplyReceived
	idEstablished
	idDisconnectSent
	idDisconnectReceived
	idFinished
)

type cmID struct {
	dev      *device
	channel  *channel
	number   uint32
	uid      uint64 // an id without one gets no events
	space    uint16
	datagram bool
	reported uint32
	state    idState
	removed  bool // its device has gone

	local, remote netip.AddrPort
	holdsPort     bool
	card          *card  // nil until the id has a device
	backlog       uint32 // how many more requests may wait unread
	joins         []*join

	tos           uint8
	reuse, v6Only bool
	ackTimeout    *uint8 // nil unless set

	connection
}

// A channel is an open rdma_cm node.
type channel struct {
	queue
	proc *process
}

func (d *device) openChannel(p *process) *channel {
	d.counts.Live.CMChannels++
	return &channel{queue{dev: d}, p}
}

func (ch *channel) close() {
	for _, id := range ch.dev.ids.all() {
		if id.channel == ch {
			id.destroy()
		}
	}
	ch.queue.close()
	ch.dev.counts.Live.CMChannels--
}

func (ch *channel) serve(c *call) error {
	switch c.Op {
	case wire.ReadEvent:
		e, err := ch.pop(c)
		if e.child != nil {
			e.child.listener.backlog++
		}
		return err
	case wire.SetOption:
		return ch.withID(uint32(c.Args[0]), func(id *cmID) error { return id.setOption(c.Args[1], c.Args[2], c.in[0]) })
	case wire.Migrate:
		return ch.migrate(c)
	case wire.Command:
		ch.dev.counts.Commands++
		return ch.command(c)
	}
	return ch.queue.serve(c)
}

func (ch *channel) command(c *call) error {
	switch c.Args[0] {
	case abi.RDMA_USER_CM_CMD_CREATE_ID:
		return run(c, ch.createID)
	case abi.RDMA_USER_CM_CMD_DESTROY_ID:
		return run(c, ch.destroyID)
	case abi.RDMA_USER_CM_CMD_BIND:
		return onID(ch, c, func(r *abi.UCMBind) uint32 { return r.ID }, (*cmID).bindCommand)
	case abi.RDMA_USER_CM_CMD_LISTEN:
		return onID(ch, c, func(r *abi.UCMListen) uint32 { return r.ID }, (*cmID).listen)
	case abi.RDMA_USER_CM_CMD_RESOLVE_ADDR:
		return onID(ch, c, func(r *abi.UCMResolveAddr) uint32 { return r.ID }, (*cmID).resolveAddr)
	case abi.RDMA_USER_CM_CMD_RESOLVE_ROUTE:
		return onID(ch, c, func(r *abi.UCMResolveRoute) uint32 { return r.ID }, (*cmID).resolveRoute)
	case abi.RDMA_USER_CM_CMD_QUERY:
		return onID(ch, c, func(r *abi.UCMQuery) uint32 { return r.ID }, (*cmID).query)
	case abi.RDMA_USER_CM_CMD_CONNECT:
		return onID(ch, c, func(r *abi.UCMConnect) uint32 { return r.ID }, (*cmID).connect)
	case abi.RDMA_USER_CM_CMD_ACCEPT:
		return onID(ch, c, func(r *abi.UCMAccept) uint32 { return r.ID }, (*cmID).accept)
	case abi.RDMA_USER_CM_CMD_REJECT:
		return onID(ch, c, func(r *abi.UCMReject) uint32 { return r.ID }, (*cmID).reject)
	case abi.RDMA_USER_CM_CMD_DISCONNECT:
		return onID(ch, c, func(r *abi.UCMDisconnect) uint32 { return r.ID }, (*cmID).disconnect)
	case abi.RDMA_USER_CM_CMD_NOTIFY:
		return onID(ch, c, func(r *abi.UCMNotify) uint32 { return r.ID }, (*cmID).notify)
	case abi.RDMA_USER_CM_CMD_INIT_QP_ATTR:
		return onID(ch, c, func(r *abi.UCMInitQPAttr) uint32 { return r.ID }, (*cmID).initQPAttr)
	case abi.RDMA_USER_CM_CMD_JOIN_MCAST:
		return onID(ch, c, func(r *abi.UCMJoinMcast) uint32 { return r.ID }, (*cmID).join)
	case abi.RDMA_USER_CM_CMD_LEAVE_MCAST:
		return run(c, ch.leave)
	}
	return refuse(unix.ENOSYS, "no such command")
}

// onID runs a command on the id that its request names.
func onID[Req any](ch *channel, c *call, number func(*Req) uint32, f func(*cmID, *Req, []byte) error) error {
	return run(c, func(req Req) (none, error) {
		return none{}, ch.withID(number(&req), func(id *cmID) error { return f(id, &req, c.out[0]) })
	})
}

func (ch *channel) withID(number uint32, f func(*cmID) error) error {
	id, err := ch.find(number)
	switch {
	case err != nil:
		return err
	case id.removed:
		return refuse(unix.ENXIO, "the device of id %d has been removed", number)
	}
	return f(id)
}

func (ch *channel) find(number uint32) (*cmID, error) {
	switch id := ch.dev.ids.get(number); {
	case id == nil:
		return nil, refuse(unix.ENOENT, "no id %d", number)
	case id.channel != ch:
		return nil, refuse(unix.EINVAL, "id %d belongs to another channel", number)
	default:
		return id, nil
	}
}

// reply copies a command's reply to out.
func reply[T any](out []byte, resp T) error {
	if len(out) < len(abi.Bytes(&resp)) {
		return refuse(unix.ENOSPC, "reply shorter than %T", resp)
	}
	copy(out, abi.Bytes(&resp))
	return nil
}

func (ch *channel) createID(req abi.UCMCreateID) (abi.UCMCreateIDResp, error) {
	var datagram bool
	switch req.Ps {
	case abi.RDMA_PS_TCP:
	case abi.RDMA_PS_UDP, abi.RDMA_PS_IPOIB:
		datagram = true
	case abi.RDMA_PS_IB:
		datagram = req.QPType == abi.IB_UVERBS_QPT_UD
	default:
		return abi.UCMCreateIDResp{}, refuse(unix.EINVAL, "port space %#x", req.Ps)
	}
	id := ch.newID(req.Ps, datagram)
	id.uid = req.UID
	return abi.UCMCreateIDResp{ID: id.number}, nil
}

func (ch *channel) newID(space uint16, datagram bool) *cmID {
	id := &cmID{dev: ch.dev, channel: ch, space: space, datagram: datagram}
	id.number = ch.dev.ids.add(id)
	ch.dev.counts.Live.IDs++
	return id
}

func (ch *channel) destroyID(req abi.UCMDestroyID) (abi.UCMDestroyIDResp, error) {
	id, err := ch.find(req.ID)
	if err != nil {
		return abi.UCMDestroyIDResp{}, err
	}
	id.destroy()
	return abi.UCMDestroyIDResp{EventsReported: id.reported}, nil
}

func (id *cmID) destroy() {
	if id.channel == nil {
		return // an unread request, whose channel was closed before its listener
	}
	ch := id.channel
	id.uid, id.channel = 0, nil
	id.abandon()
	for _, j := range slices.Clone(id.joins) {
		j.leave(ch)
	}
	for _, e := range ch.withdraw(&id.reported) {
		if e.child != nil {
			e.child.destroy()
		}
	}
	id.dev.ids.remove(id.number)
	id.dev.counts.Live.IDs--
}

// migrate moves an id and its events. The ids of its unread requests stay behind, as in the kernel.
func (ch *channel) migrate(c *call) error {
	old, ok := ch.proc.files.get(uint32(c.Args[1])).(*channel)
	if !ok {
		return refuse(unix.EINVAL, "%d is not an rdma_cm channel", c.Args[1])
	}
	return old.withID(uint32(c.Args[0]), func(id *cmID) error {
		events := old.withdraw(&id.reported)
		for _, j := range id.joins {
			events = append(events, old.withdraw(&j.reported)...)
		}
		for _, e := range events {
			ch.push(e)
		}
		id.channel, c.value = ch, uint64(id.reported)
		return nil
	})
}

func (id *cmID) setOption(level, name uint64, value []byte) error {
	if level == abi.RDMA_OPTION_IB && name == abi.RDMA_OPTION_IB_PATH {
		return id.setPath(value)
	}
	if level != abi.RDMA_OPTION_ID {
		return refuse(unix.ENOSYS, "options of level %d are not modelled", level)
	}
	size, on := len(value), abi.Decode[uint32](value) != 0
	switch {
	case name > abi.RDMA_OPTION_ID_ACK_TIMEOUT:
		return refuse(unix.ENOSYS, "no option %d", name)
	case name == abi.RDMA_OPTION_ID_TOS && size == 1:
		id.tos = value[0]
	case name == abi.RDMA_OPTION_ID_ACK_TIMEOUT && size == 1 && !id.datagram:
		id.ackTimeout = new(value[0])
	case name == abi.RDMA_OPTION_ID_REUSEADDR && size == 4 && (id.state == idIdle || on && id.state != idListening):
		id.reuse = on
	case name == abi.RDMA_OPTION_ID_AFONLY && size == 4 && id.state <= idBound:
		id.v6Only = on
	default:
		return refuse(unix.EINVAL, "option %d of %d bytes in state %d", name, size, id.state)
	}
	return nil
}

// report queues an event for the id. The caller may have filled in its parameters.
func (id *cmID) report(kind uint32, status int32, e abi.UCMEventResp) {
	if id.uid != 0 && (!id.removed || kind == cmDeviceRemoval) {
		e.UID, e.ID, e.Event, e.Status = id.uid, id.number, kind, uint32(status)
		id.channel.push(event{data: abi.Bytes(&e), reported: &id.reported})
	}
}

func (id *cmID) announce(kind uint32) { id.report(kind, 0, abi.UCMEventResp{}) }

// removeFromManager tells each id that is tied to the card. Wildcard listeners are not.
func (d *device) removeFromManager(c *card) {
	var tied []*cmID
	for _, id := range d.ids.all() {
		if id.card == c && !id.removed {
			id.removed = true
			tied = append(tied, id)
		}
	}
	for _, id := range tied {
		id.announce(cmDeviceRemoval)
		id.abandon()
	}
}

func (d *device) announceAddrChange(c *card, addr netip.Addr) {
	for _, id := range d.ids.all() {
		if id.card == c && id.local.Addr() == addr {
			id.announce(cmAddrChange)
		}
	}
}

func (d *device) dropGroups(c *card) {
	status := -int32(unix.ENETRESET)
	for _, j := range d.joins.all() {
		if j.id.card == c {
			c.dropped[j.group] = true
			e := abi.UCMEventResp{UID: j.uid, ID: j.number, Event: cmMulticastError, Status: uint32(status)}
			j.id.channel.push(event{data: abi.Bytes(&e), reported: &j.reported})
		}
	}
}

// A join is an id's membership of a multicast group.
type join struct {
	id       *cmID
	uid      uint64
	group    netip.Addr
	number   uint32
	reported uint32
}

func (id *cmID) join(req *abi.UCMJoinMcast, out []byte) error {
	const notSupported = unix.Errno(524) // the kernel's own ENOTSUPP
	group, err := parseSockaddr(req.Addr[:], req.AddrSize)
	switch {
	case err != nil:
		return err
	case req.JoinFlags >= abi.RDMA_MC_JOIN_FLAG_RESERVED, !group.Addr().IsMulticast():
		return refuse(unix.EINVAL, "cannot join %v with flags %d", group.Addr(), req.JoinFlags)
	case !id.datagram || id.card == nil || id.state != idBound && id.state != idAddrResolved:
		return refuse(unix.EINVAL, "only a UD id that is bound to the device can join")
	case !group.Addr().Is4():
		return refuse(notSupported, "RoCE v2 has no IPv6 groups")
	}
	j := &join{id: id, uid: req.UID, group: group.Addr()}
	if req.JoinFlags == abi.RDMA_MC_JOIN_FLAG_FULLMEMBER {
		delete(id.card.dropped, j.group)
	}
	j.number = id.dev.joins.add(j)
	id.joins = append(id.joins, j)
	e := abi.UCMEventResp{UID: req.UID, ID: j.number, Event: cmMulticastJoin}
	*e.Param.UD() = abi.UCMUDParam{QPNum: multicastQPN, Qkey: udQKey, AHAttr: id.routeTo(group.Addr())}
	id.channel.push(event{data: abi.Bytes(&e), reported: &j.reported})
	return reply(out, abi.UCMCreateIDResp{ID: j.number})
}

func (ch *channel) leave(req abi.UCMDestroyID) (resp abi.UCMDestroyIDResp, err error) {
	j := ch.dev.joins.get(req.ID)
	if j == nil {
		return resp, refuse(unix.ENOENT, "no membership %d", req.ID)
	}
	err = ch.withID(j.id.number, func(*cmID) error {
		j.leave(ch)
		return nil
	})
	return abi.UCMDestroyIDResp{EventsReported: j.reported}, err
}

func (j *join) leave(ch *channel) {
	ch.withdraw(&j.reported)
	ch.dev.joins.remove(j.number)
	j.id.joins = without(j.id.joins, j)
}

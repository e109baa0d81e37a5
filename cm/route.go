//go:build linux

package cm

import (
	"context"
	"math"

	"github.com/ringlane/ringlane/cm/sa"
	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/verbs"
)

// MaxPaths is the most path records that a route has.
const MaxPaths = 6

// The flags of a path, which Paths returns as its Preference.
const (
	PathGMP            = abi.IB_PATH_GMP // carries the connection manager's own messages
	PathPrimary        = abi.IB_PATH_PRIMARY
	PathAlternate      = abi.IB_PATH_ALTERNATE
	PathOutbound       = abi.IB_PATH_OUTBOUND
	PathInbound        = abi.IB_PATH_INBOUND
	PathInboundReverse = abi.IB_PATH_INBOUND_REVERSE
)

// resolveMillis is how long the kernel looks for an address or a route.
const resolveMillis = 5000

var (
	addrAnswers  = []EventType{EventAddrResolved, EventAddrError}
	routeAnswers = []EventType{EventRouteResolved, EventRouteError}
)

// Resolve finds the device and the path through which dst is reached, and binds the
// id to src, which may be zero. It calls ResolveAddr and then ResolveRoute. The id
// is then ready for Connect.
func (id *ID) Resolve(ctx context.Context, src, dst Addr) error {
	if err := id.ResolveAddr(ctx, src, dst); err != nil {
		return err
	}
	return id.ResolveRoute(ctx)
}

// ResolveAddr finds the device and the neighbour through which dst is reached,
// and binds the id to src. If src is zero, the routing table chooses it. The
// kernel gives up after 5 seconds.
func (id *ID) ResolveAddr(ctx context.Context, src, dst Addr) error {
	_, err := id.await(ctx, "resolve address", &waiter{answers: addrAnswers}, func() error { return id.resolveAddr(src, dst) })
	return err
}

// StartResolveAddr starts to find the device through which dst is reached, and returns
// at once. [EventAddrResolved] or
// [EventAddrError] follows.
func (id *ID) StartResolveAddr(src, dst Addr) error {
	return id.do("resolve address", func() error { return id.resolveAddr(src, dst) })
}

func (id *ID) resolveAddr(src, dst Addr) (err error) {
	req := abi.UCMResolveAddr{ID: id.handle, TimeoutMs: resolveMillis}
	if req.DstSize, err = dst.encode(&req.DstAddr); err != nil {
		return err
	}
	if src.IsValid() {
		if req.SrcSize, err = src.encode(&req.SrcAddr); err != nil {
			return err
		}
		if req.SrcSize != req.DstSize {
			return invalid("the source %v and the destination %v are of different families", src, dst)
		}
	}
	if !id.device.known() || !id.remote.IsValid() {
		id.remote = dst // for errors; a resolved id keeps its peer
	}
	err = id.command(abi.RDMA_USER_CM_CMD_RESOLVE_ADDR, abi.Bytes(&req), nil)
	if err != nil && src.IsValid() {
		return id.bindError(src, err)
	}
	return inOrder(routeError(dst, err), "an id resolves one address, of the family it is bound to, and not once it listens")
}

// ResolveRoute finds the path to a resolved address: from the subnet
// administrator on InfiniBand, and locally otherwise.
func (id *ID) ResolveRoute(ctx context.Context) error {
	_, err := id.await(ctx, "resolve route", &waiter{answers: routeAnswers}, id.resolveRoute)
	return err
}

// StartResolveRoute starts to find the path to a resolved address, and returns at
// once. [EventRouteResolved] or
// [EventRouteError] follows.
func (id *ID) StartResolveRoute() error { return id.do("resolve route", id.resolveRoute) }

const routeOrder = "resolve the address first, and the route once"

func (id *ID) resolveRoute() error {
	req := abi.UCMResolveRoute{ID: id.handle, TimeoutMs: resolveMillis}
	return inOrder(routeError(id.remote, id.command(abi.RDMA_USER_CM_CMD_RESOLVE_ROUTE, abi.Bytes(&req), nil)), routeOrder)
}

// SetPath takes the place of ResolveRoute for a caller who has the path, from
// package sa or from an earlier id. It is used in both directions.
func (id *ID) SetPath(ctx context.Context, path sa.PathRecord) error {
	_, err := id.await(ctx, "set path", &waiter{answers: routeAnswers}, func() error {
		wire, err := path.MarshalBinary()
		if err != nil {
			return err
		}
		// The kernel takes no path with other flags (ucma_set_ib_path).
		data := abi.PathRecData{Flags: PathGMP | PathPrimary | PathOutbound | PathInboundReverse}
		copy(abi.SliceBytes(data.PathRec[:]), wire)
		err = id.use(func(file kernel.CM) error {
			return file.SetOption(id.handle, abi.RDMA_OPTION_IB, abi.RDMA_OPTION_IB_PATH, abi.Bytes(&data))
		})
		return inOrder(routeError(id.remote, err), routeOrder)
	})
	return err
}

// pathReply is the reply to a path query. The kernel fills an entry only if
// there is room beyond it (ucma_query_path), so the last one is spare.
type pathReply struct {
	abi.UCMQueryPathResp
	paths [MaxPaths + 1]abi.PathRecData
}

// Paths returns the path records of the id's route: none before it is resolved
// or on iWARP, one on RoCE, and on InfiniBand up to [MaxPaths], of which Linux
// 6.12 gives two at most. The Preference
// of each holds its flags, such as [PathPrimary]. On RoCE the LIDs mean nothing.
func (id *ID) Paths() ([]sa.PathRecord, error) {
	var paths []sa.PathRecord
	err := id.do("query paths", func() (err error) {
		var reply pathReply
		if err := id.query(abi.RDMA_USER_CM_QUERY_PATH, abi.Bytes(&reply)); err != nil {
			return err
		}
		paths, err = reply.decode()
		return err
	})
	return paths, err
}

func (r *pathReply) decode() ([]sa.PathRecord, error) {
	paths := make([]sa.PathRecord, min(r.NumPaths, MaxPaths))
	for i := range paths {
		if err := paths[i].UnmarshalBinary(abi.SliceBytes(r.paths[i].PathRec[:])); err != nil {
			return nil, err
		}
		paths[i].Preference = uint8(r.paths[i].Flags)
	}
	return paths, nil
}

// GIDs returns both ends as InfiniBand sees them: GID, partition key and service id.
func (id *ID) GIDs() (local, remote IBAddr, err error) {
	err = id.do("query GIDs", func() error {
		var reply abi.UCMQueryAddrResp
		if err := id.query(abi.RDMA_USER_CM_QUERY_GID, abi.Bytes(&reply)); err != nil {
			return err
		}
		local, remote = decodeAddr(&reply.SrcAddr).ib, decodeAddr(&reply.DstAddr).ib
		return nil
	})
	return local, remote, err
}

func (id *ID) query(option uint32, reply []byte) error {
	req := abi.UCMQuery{ID: id.handle, Option: option}
	return id.command(abi.RDMA_USER_CM_CMD_QUERY, abi.Bytes(&req), reply)
}

// refresh asks the kernel for the id's addresses and device.
func (id *ID) refresh() error {
	reply := abi.UCMQueryAddrResp{IbdevIndex: math.MaxUint32} // verbs.AnyIndex, if the kernel is too old to set it
	if err := id.query(abi.RDMA_USER_CM_QUERY_ADDR, abi.Bytes(&reply)); err != nil {
		return err
	}
	id.local, id.remote = decodeAddr(&reply.SrcAddr), decodeAddr(&reply.DstAddr)
	id.device.guid = verbs.GUID(be.Uint64(abi.Bytes(&reply.NodeGUID)))
	id.device.index, id.device.port = int(int32(reply.IbdevIndex)), reply.PortNum
	return nil
}

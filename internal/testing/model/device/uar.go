//go:build linux

package device

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/testing/model/wire"
)

// The layout of a UAR page.
const (
	armRegister  = 0x20
	firstBfreg   = 0x800
	bfregSize    = 512 // two halves, used in turn
	bfregsPerUAR = 2

	firstMapPage = 9 << 8 // of the offsets that the driver gives to the pages it allocates
)

// flushInterval is how soon receives posted to a failed queue pair are noticed. No doorbell announces them.
const flushInterval = 2 * time.Millisecond

// A uar is a page of doorbell registers: here a memfd that both sides map.
//
// A card sees every store to it. The model sees only the last store to each
// register since it last looked, so after a doorbell it also sweeps the records
// of all queues on the page. Sweeps are paced to take a fifth of the time at
// most, and the queue that a doorbell names does not wait for one.
type uar struct {
	ctx  *context
	id   uint32
	fd   int
	page []byte
	qps  map[uint32]*qp
	cqs  map[uint32]*cq

	sendDue, armDue bool // a doorbell of that kind may have been overwritten
	failedQPs       int
	nextSweep       time.Time
}

func (ctx *context) newUAR() (*uar, error) {
	fd, err := unix.MemfdCreate("mlx5-model-uar", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	u := &uar{ctx: ctx, fd: fd, qps: map[uint32]*qp{}, cqs: map[uint32]*cq{}}
	if err = unix.Ftruncate(fd, int64(ctx.dev.pinUnit)); err == nil {
		u.page, err = unix.Mmap(fd, 0, int(pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	u.id = ctx.uars.add(u)
	return u, nil
}

func (u *uar) inUse() bool { return len(u.qps)+len(u.cqs) > 0 }

func (u *uar) release() {
	u.ctx.uars.remove(u.id)
	_ = unix.Munmap(u.page) // cannot fail on a whole mapping
	unix.Close(u.fd)
}

// uarFor returns the page that a new queue names. A flag must say that it names one.
// The ids of pages start well above zero, so that mixing them up with handles shows.
func (ctx *context) uarFor(flagged bool, pageID uint32) (*uar, error) {
	u := ctx.uars.get(pageID - ctx.card.FirstUAR)
	if !flagged || u == nil {
		return nil, refuse(unix.EINVAL, "no UAR page %d, or no flag for it", pageID)
	}
	return u, nil
}

// method serves the UAR object (hw/mlx5/main.c), the only one of the ioctl interface that the model has.
func (ctx *context) method(c *call) error {
	if c.Args[0] != abi.MLX5_IB_OBJECT_UAR {
		return refuse(unix.EPROTONOSUPPORT, "no object %#x", c.Args[0])
	}
	attrs := make([]wire.Attr, len(c.in[0])/len(abi.Bytes(new(wire.Attr))))
	copy(abi.SliceBytes(attrs), c.in[0])
	var missing error
	attr := func(id, size uint32) *uint64 {
		for i, a := range attrs {
			if a.ID == id && a.Size == size {
				return &attrs[i].Value
			}
		}
		missing = refuse(unix.EINVAL, "attribute %#x is missing or of the wrong size", id)
		return new(uint64)
	}
	switch c.Args[1] {
	case abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC:
		handle, kind := attr(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, 0), attr(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, 8)
		offset, length := attr(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, 8), attr(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, 4)
		pageID := attr(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, 4)
		if missing != nil {
			return missing
		}
		if *kind > abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC {
			return refuse(unix.EOPNOTSUPP, "UAR of type %d", *kind)
		}
		u, err := ctx.newUAR()
		if err != nil {
			return err
		}
		*handle, *pageID = uint64(ctx.objects.add(u)), uint64(ctx.card.FirstUAR+u.id)
		*offset, *length = (firstMapPage+uint64(u.id))*pageSize, ctx.dev.pinUnit
		copy(c.out[0], abi.SliceBytes(attrs))
		return nil
	case abi.MLX5_IB_METHOD_UAR_OBJ_DESTROY:
		handle := attr(abi.MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE, 0)
		if missing != nil {
			return missing
		}
		copy(c.out[0], c.in[0])
		_, err := destroy[*uar](ctx, uint32(*handle))
		return err
	}
	return refuse(unix.EPROTONOSUPPORT, "no method %#x", c.Args[1])
}

func (ctx *context) mapUAR(c *call) (err error) {
	offset, size := c.Args[0], c.Args[1]
	u := ctx.uars.get(uint32(offset/pageSize - firstMapPage))
	if u == nil || size != ctx.dev.pinUnit || offset%pageSize != 0 {
		return refuse(unix.EINVAL, "nothing to map at %#x for %d bytes", offset, size)
	}
	c.attach, err = unix.FcntlInt(uintptr(u.fd), unix.F_DUPFD_CLOEXEC, 0)
	return err
}

// poll acts on the stores to the page, and reports whether there were any.
func (u *uar) poll(thorough bool) (rung bool) {
	dev := u.ctx.dev
	// A BlueFlame store holds the whole entry, but the card may always fetch it from the ring instead.
	for at := firstBfreg; at < firstBfreg+bfregsPerUAR*bfregSize; at += bfregSize / 2 {
		if store, ok := takeRegister(u.page, at); ok {
			dev.counts.Doorbells++
			rung, u.sendDue = true, len(u.qps) > 1
			if q := u.qps[be.Uint32(store[4:])>>8]; q != nil {
				q.fetchRecord()
			} else {
				dev.fault("doorbell %x names no queue pair of its UAR page", store)
			}
		}
	}
	if store, ok := takeRegister(u.page, armRegister); ok {
		rung, u.armDue = true, len(u.cqs) > 1
		if q := u.cqs[be.Uint32(store[4:])]; q != nil {
			q.fetchArm()
		} else {
			dev.fault("arming doorbell %x names no CQ of its UAR page", store)
		}
	}
	switch due := u.sendDue || u.armDue; {
	case due && (thorough || dev.now.After(u.nextSweep)):
		u.sweep()
	case u.failedQPs > 0 && dev.now.After(u.nextSweep.Add(flushInterval)):
		u.sweep()
	}
	return rung
}

func (u *uar) sweep() {
	start := time.Now()
	records := recordCache{proc: u.ctx.proc}
	if u.sendDue || u.failedQPs > 0 {
		for _, q := range u.qps {
			if (u.sendDue || q.attr.QPState == stateError) && q.hasNews(records.peek(q.memory.record)) {
				q.fetchRecord()
			}
		}
	}
	if u.armDue {
		for _, q := range u.cqs {
			if records.peek(q.memory.record)[armWord] != q.lastArm {
				q.fetchArm()
			}
		}
	}
	u.sendDue, u.armDue = false, false
	u.nextSweep = start.Add(5 * time.Since(start))
}

// A recordCache reads doorbell records by the page, which is far cheaper when
// there are thousands. A record that is being stored may come out torn, but
// that store has its own doorbell to come.
type recordCache struct {
	proc  *process
	pages map[uint64]*[4096]byte
}

func (c *recordCache) peek(addr uint64) record {
	base := addr &^ 4095
	page := c.pages[base]
	if page == nil {
		if c.pages == nil {
			c.pages = map[uint64]*[4096]byte{}
		}
		page = new([4096]byte)
		c.pages[base] = page
		c.proc.read(page[:], extent{base, 4096})
	}
	return record{be.Uint32(page[addr-base:]), be.Uint32(page[addr-base+4:])}
}

//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/mmap"
)

// A UAR (user access region) is 4 KiB of device registers. A larger system
// page holds several, if the firmware allows that.
const (
	uarSize         = 4096
	uarArmOffset    = 0x20  // the register that arms CQs
	uarSendOffset   = 0x800 // the first send register
	blueFlamePerUAR = 2     // of its four send registers, those that take BlueFlame

	// maxBlueFlame bounds our use of UARs, of which a card has few.
	maxBlueFlame = 16
)

// A register is where a QP announces its sends.
//
// The uncached register is shared, which is safe because a doorbell is one
// 64-bit store. A BlueFlame register belongs to one QP at a time, so needs no
// lock. It has two halves, and the card requires doorbells to alternate between them.
type register struct {
	uar  uint32 // the kernel's index of its UAR
	mem  []byte
	half int // bytes in each half; 0 on the uncached register
	next int // offset of the half to use next
}

// doorbells holds a context's mapped UARs.
type doorbells struct {
	file     kernel.Verbs
	uncached register
	arm      *uint64 // in the uncached register's UAR

	blueFlameSize int // bytes in a BlueFlame register; 0 if they are not in use
	uarsPerPage   int

	mu        sync.Mutex
	pages     []kernel.Mapping
	idle      []*register // BlueFlame registers without a QP
	blueFlame int         // how many exist
}

func (d *doorbells) open(file kernel.Verbs, limits *abi.MLX5AllocUcontextResp, blueFlame bool) error {
	d.file, d.uarsPerPage = file, max(int(limits.NumUarsPerPage), 1)
	// The kernel reports a size of 0 where write combining does not work, as in many virtual machines.
	if size := int(limits.BFRegSize); blueFlame && size%(2*mmap.BurstSize) == 0 && uarSendOffset+blueFlamePerUAR*size <= uarSize {
		d.blueFlameSize = size
	}
	page, uar, err := d.mapPage(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC)
	if err != nil {
		return err
	}
	if uar > math.MaxUint16 {
		return fmt.Errorf("mlx5: doorbell page %d is beyond what the command that creates a CQ can name: %w", uar, errors.ErrUnsupported)
	}
	d.uncached = register{uar: uar, mem: page[uarSendOffset:]}
	d.arm = word[uint64](page[uarArmOffset:])
	return nil
}

// mapPage allocates and maps a page of UARs, and returns the index of its first.
// The kernel frees the page when the device is closed.
func (d *doorbells) mapPage(kind uint64) (page []byte, uar uint32, err error) {
	var offset int64
	var length uint32
	err = d.file.Method(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC, []kernel.Attr{
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE},
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, In: abi.Bytes(&kind)},
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, Out: abi.Bytes(&offset)},
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, Out: abi.Bytes(&length)},
		{ID: abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, Out: abi.Bytes(&uar)},
	})
	if err != nil {
		return nil, 0, fmt.Errorf("mlx5: allocate a doorbell page: %w (the card has a fixed number; close other users of the device)", err)
	}
	if length < uarSize {
		return nil, 0, fmt.Errorf("mlx5: the kernel offers a doorbell page of only %d bytes: %w", length, errors.ErrUnsupported)
	}
	m, err := d.file.Map(offset, int(length), syscall.PROT_WRITE)
	if err != nil {
		return nil, 0, fmt.Errorf("mlx5: map a doorbell page: %w", err)
	}
	d.pages = append(d.pages, m)
	return m.Bytes(), uar, nil
}

// take returns a BlueFlame register if one is wanted and can be had, and otherwise the uncached one.
func (d *doorbells) take() *register {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.idle) == 0 && d.blueFlameSize > 0 && d.blueFlame < maxBlueFlame {
		d.addBlueFlame()
	}
	if len(d.idle) == 0 {
		return &d.uncached
	}
	r := d.idle[0]
	d.idle = d.idle[1:]
	return r
}

func (d *doorbells) addBlueFlame() {
	page, uar, err := d.mapPage(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF)
	if err != nil {
		d.blueFlameSize = 0 // the uncached register serves as well, so ask no more
		return
	}
	page = page[:min(len(page), d.uarsPerPage*uarSize)]
	for ; len(page) >= uarSize && d.blueFlame < maxBlueFlame; page, uar = page[uarSize:], uar+1 {
		for i := range blueFlamePerUAR {
			mem := page[uarSendOffset+i*d.blueFlameSize:][:d.blueFlameSize]
			d.idle = append(d.idle, &register{uar: uar, mem: mem, half: d.blueFlameSize / 2})
			d.blueFlame++
		}
	}
}

func (d *doorbells) release(r *register) {
	if r == &d.uncached {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.idle = append(d.idle, r)
}

func (d *doorbells) unmap() (err error) {
	for _, m := range d.pages {
		err = errors.Join(err, m.Close())
	}
	return err
}
